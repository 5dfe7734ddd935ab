"""The release's profiles, as asv discovers them, and every key that a profile could have."""

import pytest
from released_commands import cells_by_suite, discover, unit_and_version
from released_surface import released

PROFILES = released("profiles.toml")
BENCHMARKS = PROFILES.pop("benchmarks")

ATTN_TYPES = ["dense", "sparse", "minference", "a_shape"]
KV_TYPES = ["auto", "fp8", "fp8_e4m3", "fp8_e5m2"]
ENGINE = {"attn_type": ATTN_TYPES, "kv_cache_dtype": KV_TYPES}
# With the least value of each number.
KEYS = {
    "inference": dict.fromkeys(("context_length", "batch_size", "chunk_size", "output_tokens"), 1) | ENGINE,
    "load": dict.fromkeys(("num_requests", "input_tokens", "output_tokens", "max_num_seqs", "chunk_size"), 1)
    | {"pool_percent": 1, "kv_cache_dtype": KV_TYPES},
    "shared_prefix": {"prefix_tokens": 1, "suffix_tokens": 0, "num_prefixes": 1, "requests_per_prefix": 2}
    | {"output_tokens": 1, **ENGINE},
    "chunked_decode": {"context_length": 1, "num_decoders": 1, "chunk_size": 1, **ENGINE},
    "soak": dict.fromkeys(("requests_per_sample", "num_chats", "turn_tokens", "output_tokens", "num_turns"), 1)
    | {"kv_cache_dtype": KV_TYPES},
    "needle_job": {"context_length": 200, "offload": ["off", "on"], **ENGINE},
    "quality": {"context_length": 1024, **ENGINE},
    "kernel_prefill": {"context_length": 1, "kv_cache_dtype": KV_TYPES},
    "kernel_decode": {"context_length": 1, "batch_size": 1, "kv_cache_dtype": KV_TYPES},
}


@pytest.mark.parametrize("profile", PROFILES)
def test_a_profile_keeps_its_cells_and_their_benchmarks_units_and_versions(tmp_path, profile):
    variables = {} if profile == "default" else {"LONGWATCH_PROFILE": profile}
    found = {one["name"]: one for one in discover(tmp_path, **variables)}
    for name, expected in BENCHMARKS.items():
        if cells := PROFILES[profile].get(name.partition(".")[0]):
            assert unit_and_version(found[name]) == expected, name
            assert [cell for cell in cells if cell not in found[name]["params"][0]] == [], name


def test_a_profile_takes_every_released_key_and_choice(tmp_path):
    tables = [
        f"[[{suite}]]\n" + "".join(f"{key} = {value}\n" for key, value in keys.items()) for suite, keys in KEYS.items()
    ]
    (tmp_path / "all.toml").write_text("model = 'builtin:tiny'\nsamples = 3\ntimeout_s = 77\n" + "".join(tables))
    found = discover(tmp_path, LONGWATCH_PROFILE="all.toml")
    assert {one["timeout"] for one in found if one["name"] in BENCHMARKS} == {77}
    cells = cells_by_suite(found)
    for suite, keys in KEYS.items():
        expected = {
            f"{key}={one}" for key, value in keys.items() for one in (value if type(value) is list else [value])
        }
        assert expected <= {setting for cell in cells[suite] for setting in cell.split(", ")}


def test_asv_takes_the_model_the_jobs_and_the_shard_from_variables(tmp_path):
    (tmp_path / "two.toml").write_text(
        "model = 'builtin:tiny'\n[[inference]]\ncontext_length = [64, 4096]\n"
        "[[quality]]\nmodel = 'builtin:tiny'\ncontext_length = 1024\n"
    )

    def cells(**variables):
        found = cells_by_suite(discover(tmp_path, LONGWATCH_PROFILE="two.toml", **variables))
        return {" ".join(cell.split(", ")[:2]) for own in found.values() for cell in own}

    assert cells(LONGWATCH_MODEL="builtin:lookup", LONGWATCH_JOBS="0-2") == {
        "model=builtin:lookup context_length=64",
        "model=builtin:tiny context_length=1024",
    }
    first, second = cells(LONGWATCH_SHARD="1/2"), cells(LONGWATCH_SHARD="2/2")
    assert first and second and not first & second and len(first | second) == 3
