import pytest

from longwatch.benchmarks.cost import estimated_s
from longwatch.benchmarks.engine_params import engine_arguments
from longwatch.benchmarks.profile import load_profile
from longwatch.benchmarks.selection import selected_profile
from longwatch.benchmarks.suite import SettingsError

MODEL = 'model = "builtin:tiny"\n'


def read(tmp_path, text, **variables):
    (tmp_path / "mine.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return selected_profile({"LONGWATCH_PROFILE": "mine.toml", "ASV_CONF_DIR": str(tmp_path), **variables})


def nightly_cells(**variables):
    profile = selected_profile({"LONGWATCH_PROFILE": "nightly", **variables})
    return [(cell.suite.name, cell.label) for cell in profile.cells]


@pytest.mark.parametrize("name", ["smoke", "default", "nightly", "nightly-gpu"])
def test_each_built_in_profile_varies_every_setting(name):
    cells = [cell for cell in load_profile(name).cells if cell.suite.name == "inference"]

    for setting in ("context_length", "batch_size", "attn_type", "kv_cache_dtype", "chunk_size"):
        assert len({cell.params[setting] for cell in cells}) > 1


def test_the_default_profile_varies_each_feature_alone_at_three_lengths():
    cells = load_profile("default").cells
    timed = [cell.params for cell in cells if cell.suite.name == "inference"]

    for name, on, off in (("attn_type", "sparse", "dense"), ("kv_cache_dtype", "fp8", "auto")):
        paired = {one["context_length"] for one in timed if one[name] == on and {**one, name: off} in timed}
        assert paired >= {512, 2048, 8000}
    assert load_profile("default").context_lengths == [128, 512, 2048, 8000]  # which --jobs counts
    assert len({one["batch_size"] for one in timed}) == 3
    assert len([cell for cell in cells if cell.suite.name == "needle_job"]) > 1


def test_the_gate_has_a_long_context_and_a_soak():
    profile = load_profile("gate")

    assert max(profile.context_lengths) >= 16384 and "soak" in {cell.suite.name for cell in profile.cells}


def test_lists_multiply_within_a_table_and_repeated_cells_count_once(tmp_path):
    text = (
        MODEL + "[[inference]]\ncontext_length = [8, 4]\nbatch_size = [1, 2]\n[[inference]]\ncontext_length = [4, 16]"
    )

    cells = read(tmp_path, text).cells

    sizes = [(cell.params["context_length"], cell.params["batch_size"]) for cell in cells]
    assert sizes == [(8, 1), (8, 2), (4, 1), (4, 2), (16, 1)]


def test_an_engine_argument_is_named_only_where_it_is_not_the_default(tmp_path):
    text = MODEL + "[[soak]]\nrequests_per_sample = 8\n"

    (plain,) = read(tmp_path, text).cells
    one, two = read(tmp_path, text + "tensor_parallel_size = [1, 2]").cells

    assert one == plain and two.params == {**plain.params, "tensor_parallel_size": 2}
    with pytest.raises(SettingsError, match="unknown key 'tensor_parallel_size'"):
        read(tmp_path, "[[kernel_decode]]\ncontext_length = 8\ntensor_parallel_size = 2")


def test_a_file_saved_on_windows_reads_the_same(tmp_path):
    text = MODEL + "[inference]\ncontext_length = 8\n"

    assert read(tmp_path, text.replace("\n", "\r\n").encode("utf-8-sig")) == read(tmp_path, text)


def test_the_model_setting_replaces_the_profiles_but_not_a_tables_own(tmp_path):
    (tmp_path / "checkpoint").mkdir()
    text = MODEL + '[[inference]]\ncontext_length = 8\n[[soak]]\nmodel = "builtin:tiny"\nrequests_per_sample = 1'

    cells = read(tmp_path, text, LONGWATCH_MODEL="./checkpoint/").cells

    assert [cell.params["model"] for cell in cells] == [str(tmp_path.resolve() / "checkpoint"), "builtin:tiny"]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "there are no cells"),
        ("model = ", "not valid TOML.*(line 1|end of document)"),
        (MODEL.encode("utf-16"), "save it as UTF-8"),
        ("[[inference]]\ncontext_length = 8", "the model is missing"),
        (MODEL + "[[infrence]]", "unknown key 'infrence'"),
        (MODEL + "inference = 3", "must be a table"),
        (MODEL + "[[inference]]\nbatch_size = 2", "needs a value for context_length"),
        (MODEL + "[[inference]]\ncontext_length = 8\nsamples = 5", "unknown key 'samples'"),
        (MODEL + "[[inference]]\ncontext_length = [8, 0]", "context_length is 0"),
        (MODEL + "[[inference]]\ncontext_length = true", "context_length is True"),
        (MODEL + '[[inference]]\ncontext_length = "8K"', "context_length is '8K'"),
        (MODEL + '[[inference]]\ncontext_length = 8\nattn_type = "fast"', "choose one of dense, sparse"),
        (MODEL + "samples = 2\n[[inference]]\ncontext_length = 8", "samples is 2.*at least 3"),
        (MODEL + f"[[inference]]\ncontext_length = {[*range(1, 99)]}\nbatch_size = {[*range(1, 99)]}", "over 2000"),
    ],
    ids=range(14),
)
def test_a_bad_profile_gets_one_line_that_names_the_cause(tmp_path, text, message):
    with pytest.raises(SettingsError, match=message) as refusal:
        read(tmp_path, text)

    assert "\n" not in str(refusal.value)


@pytest.mark.parametrize(("jobs", "lengths"), [("0-1", {128}), ("1-3", {512, 2048}), ("2-15", {2048})])
def test_jobs_is_a_half_open_slice_of_the_context_lengths(jobs, lengths):
    cells = selected_profile({"LONGWATCH_PROFILE": "smoke", "LONGWATCH_JOBS": jobs}).cells

    assert {cell.params["context_length"] for cell in cells} == lengths


@pytest.mark.parametrize(("name", "parts"), [("JOBS", ["0-1", "1-3", "3-99"]), ("SHARD", ["1/3", "2/3", "3/3"])])
def test_job_ranges_and_shards_each_cover_every_cell_once(name, parts):
    shares = [nightly_cells(**{f"LONGWATCH_{name}": part}) for part in parts]

    assert all(shares)
    assert sorted(cell for share in shares for cell in share) == sorted(nightly_cells())


def test_shards_are_balanced_by_time_and_another_model_moves_no_cell():
    def shares(**variables):
        shards = ({"LONGWATCH_PROFILE": "nightly", "LONGWATCH_SHARD": f"{number}/3"} for number in (1, 2, 3))
        return [selected_profile(shard | variables).cells for shard in shards]

    def without_model(cells):
        return [(cell.suite.name, {**cell.params, "model": None}) for cell in cells]

    seconds = [sum(estimated_s(cell.suite, cell.params, 3) for cell in cells) for cells in shares()]
    assert max(seconds) < 1.1 * min(seconds)
    assert [*map(without_model, shares(LONGWATCH_MODEL="builtin:tiny"))] == [*map(without_model, shares())]


def test_the_nightly_profile_is_estimated_at_well_under_two_hours():
    profile = load_profile("nightly")

    assert sum(estimated_s(cell.suite, cell.params, profile.num_samples) for cell in profile.cells) < 80 * 60


def test_a_cell_keeps_its_shard_under_a_job_range():
    both = nightly_cells(LONGWATCH_SHARD="2/3", LONGWATCH_JOBS="1-3")

    assert set(both) == set(nightly_cells(LONGWATCH_SHARD="2/3")) & set(nightly_cells(LONGWATCH_JOBS="1-3"))


@pytest.mark.parametrize(
    ("name", "value"),
    [("JOBS", bad) for bad in ("4", "a-b", "2-1", "1-1", "-1-2", "1-", "50-60", "1-2-3")]
    + [("SHARD", bad) for bad in ("0/2", "3/2", "1", "1/0")],
)
def test_a_malformed_job_range_or_shard_is_refused(name, value):
    with pytest.raises(SettingsError, match=f"LONGWATCH_{name}"):
        nightly_cells(**{f"LONGWATCH_{name}": value})


def test_sparse_settings_multiply_and_dense_stands_once_beside_them(tmp_path):
    table = MODEL + '[[quality]]\ncontext_length = 1024\nattn_type = ["dense", "sparse"]\n'

    dotted = read(tmp_path, table + "sparse_config.mass = [0.9, 1]\nsparse_config.window = 64").cells
    listed = read(tmp_path, table + "sparse_config = [{mass = 0.9, window = 64}, {window = 64, mass = 1.0}]").cells

    assert [cell.label for cell in dotted] == [cell.label for cell in listed]
    assert [engine_arguments(cell.params).get("sparse_config") for cell in dotted] == [
        None,
        {"mass": 0.9, "window": 64},
        {"mass": 1.0, "window": 64},
    ]


def test_each_attention_is_swept_only_over_the_settings_that_it_heeds(tmp_path):
    table = """[[quality]]
    context_length = 1024
    attn_type = ["sparse", "adaptive", "a_shape"]
    sparse_config = {mass = [0.8, 0.9], threshold = [0.1, 0.2], window = 64}"""

    found = [engine_arguments(cell.params) for cell in read(tmp_path, MODEL + table).cells]

    assert [(one["attn_type"], one["sparse_config"]) for one in found] == [
        *(("sparse", {"mass": mass, "window": 64}) for mass in (0.8, 0.9)),
        *(("adaptive", {"threshold": threshold, "window": 64}) for threshold in (0.1, 0.2)),
        ("a_shape", {"window": 64}),
    ]


def test_a_pattern_file_is_known_by_its_name_and_content_wherever_it_lies(tmp_path):
    def cell(folder, content):
        (tmp_path / folder).mkdir(exist_ok=True)
        (tmp_path / folder / "heads.json").write_text(content)
        table = f'[[quality]]\ncontext_length = 1024\nattn_type = "minference"\npattern_path = "{folder}/heads.json"'
        return read(tmp_path, MODEL + table).cells[0]

    assert cell("here", "[]") == cell("there", "[]") != cell("there", "[{}]")
    assert cell("here", "[]").paths == {"pattern_path": str(tmp_path.resolve() / "here/heads.json")}


def test_a_shipped_pattern_file_is_for_the_profiles_own_model_only():
    own, other = (load_profile("tradeoffs", model).cells for model in (None, "builtin:tiny"))

    assert len(own) == len(other) and any(cell.paths for cell in own) and not any(cell.paths for cell in other)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ('attn_type = "sparse"\nsparse_config.mass = 95', "sparse_config.mass is 95: give a number from 0 to 1"),
        ('attn_type = "sparse"\nsparse_config.mass = nan', "sparse_config.mass is nan"),
        ('attn_type = "sparse"\nsparse_config.mas = 0.9', "write sparse_config.mass"),
        ('attn_type = "sparse"\nmass = 0.9', "write sparse_config.mass"),
        ('attn_type = "sparse"\nsparse_config = "{mass: 1}"', "a line such as sparse_config.mass = 0.9"),
        ("sparse_config.mass = 0.9", 'set attn_type = "sparse"'),
        ("sparse_config.threshold = 0.1", 'set attn_type = "adaptive"'),
        ('attn_type = "adaptive"\nsparse_config.mass = [0.8, 0.9]', "mass, which its attention does not use"),
        ('attn_type = "sparse"\nsparse_config.columns = 64', 'set attn_type = "minference"'),
        ('attn_type = "minference"\npattern_path = "absent.json"', "absent.json cannot be read"),
        ("max_num_batched_tokens = 64", "write chunk_size"),
        ("enable_prefix_caching = 0", "give true or false"),
        ('dtype = "fp16"', "choose one of auto, float32"),
    ],
)
def test_a_bad_engine_argument_gets_its_cause_and_fix(tmp_path, line, message):
    with pytest.raises(SettingsError, match=message):
        read(tmp_path, f"{MODEL}[[quality]]\ncontext_length = 1024\n{line}")
