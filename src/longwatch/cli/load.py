"""`longwatch load`."""

import math
import os
from dataclasses import replace
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option

from longwatch.cli.options import Db, Format, Jobs, ReportFormat, Threshold
from longwatch.measure.load.errors import MAX_LOAD, MAX_TOKENS, EndpointError

_Lists = list[str] | None


def _list(text: str) -> Any:
    return Option(metavar="N,N,...", help=text)


def _count(text: str, least: int = 1, most: int = MAX_TOKENS) -> Any:
    return Option(metavar="N", min=least, max=most, help=text)


def load(
    context: Context,
    url: Annotated[str, Argument(metavar="URL", help="The server, such as http://127.0.0.1:8000.")],
    url_b: Annotated[
        str | None, Argument(metavar="[URL_B]", help="A second server. The two take turns, and B is judged against A.")
    ] = None,
    model: Annotated[
        str | None, Option(envvar="LONGWATCH_MODEL", metavar="NAME", help="Default: the server's only model.")
    ] = None,
    context_length: Annotated[_Lists, _list("Prompt lengths in the server's tokens. Default: 128,512.")] = None,
    dataset: Annotated[
        Path | None, Option(metavar="FILE", help="Send these prompts or chats: JSON Lines, or ShareGPT's file.")
    ] = None,
    trace: Annotated[
        Path | None, Option(metavar="FILE", help="Replay the times, lengths and shared prefixes of a Mooncake trace.")
    ] = None,
    time_scale: Annotated[
        _Lists, Option(metavar="X,X,...", help="Multiplies a trace's times: 2 halves the rate, and 0.5 doubles it.")
    ] = None,
    length_scale: Annotated[
        float, Option(metavar="X", help="Multiplies the lengths of a trace's or dataset's prompts and answers.")
    ] = 1,
    concurrency: Annotated[
        _Lists, _list("Numbers of clients that each wait for their answer. Default: 1, without --request-rate.")
    ] = None,
    request_rate: Annotated[
        _Lists, _list("Poisson arrivals a second, whatever the server does. `auto` finds the highest that holds.")
    ] = None,
    goodput: Annotated[
        _Lists, Option(metavar="GOALS", help="A good request's limits in ms, such as ttft:200,tpot:50,e2el:5000.")
    ] = None,
    max_concurrency: Annotated[
        int | None, _count("At a request rate, hold back requests beyond this many. Their wait counts.", 1, MAX_LOAD)
    ] = None,
    jobs: Jobs = None,
    output_tokens: Annotated[int, _count("Tokens in each answer. If given, it replaces a file's own lengths.")] = 32,
    requests: Annotated[
        int | None,
        _count("Requests a repeat. Default: 2 a client, 10 seconds of arrivals, a whole trace, or 200 of a dataset."),
    ] = None,
    repeats: Annotated[
        int, _count("How often each cell is measured. A trace or a search runs once, unless this is given.", 1, 1000)
    ] = 5,
    shared_prefix: Annotated[int, _count("Tokens that the prompts of one repeat start with in common.", 0)] = 0,
    turns: Annotated[int, _count("Make each request a chat that grows over this many turns.")] = 1,
    turn_tokens: Annotated[int, _count("Tokens that the user adds in each later turn.")] = 64,
    chat: Annotated[bool, Option("--chat", help="Use /chat/completions, and not /completions.")] = False,
    ignore_eos: Annotated[bool, Option(help="Ask for answers of full length, and fail shorter ones.")] = True,
    extra_body: Annotated[
        str | None, Option(metavar="JSON", help="Fields to add to each request. A null removes one.")
    ] = None,
    seed: Annotated[int, _count("Of the arrival times.", 0, 2**32)] = 0,
    timeout: Annotated[float, Option(metavar="SECONDS", help="The longest that one request may take.")] = 600,
    wait: Annotated[float, Option(metavar="SECONDS", help="How long to wait for a server that is starting.")] = 0,
    pid: Annotated[
        list[int] | None,
        Option("--pid", metavar="PID", help="Record the memory of this process and its children, on GPUs too."),
    ] = None,
    metrics_url: Annotated[
        _Lists,
        Option(metavar="URL", help="The server's Prometheus page, or `none`. Default: /metrics, if it is there."),
    ] = None,
    param: Annotated[
        _Lists, Option(metavar="NAME=VALUE", help="Labels the server's configuration, and keeps its series apart.")
    ] = None,
    threshold: Threshold = None,
    project: Annotated[str | None, Option(metavar="NAME", help="Store the results under this project.")] = None,
    commit: Annotated[
        str | None, Option(metavar="LABEL", help="Store the results under the server's git revision or version.")
    ] = None,
    repo: Annotated[
        Path | None, Option(metavar="DIR", help="The server's git repository. Default: the current one.")
    ] = None,
    machine: Annotated[
        str | None, Option(envvar="LONGWATCH_MACHINE", metavar="NAME", help="The server's machine.")
    ] = None,
    remote: Annotated[
        bool, Option("--remote", help="The server is on another machine, although the URL is local, as in a tunnel.")
    ] = False,
    output_format: Format = ReportFormat.TABLE,
    db: Db = None,
) -> None:
    """Measure an OpenAI-compatible server under load. Exits 1 if a request fails, is cut short or gets a 429.

    The API key comes from LONGWATCH_API_KEY, or else OPENAI_API_KEY. --project and --commit store the results.
    With two URLs it also exits 1 if B is worse than A. --param, --model, --commit and --machine then take A,B, and
    --pid and --metrics-url are given twice.
    """
    from longwatch.measure.load import flags
    from longwatch.measure.load.address import Endpoint
    from longwatch.measure.load.answer import parse_json
    from longwatch.measure.load.memory import ServerMemory
    from longwatch.measure.load.plan import Plan
    from longwatch.measure.load.run import Server, run_load
    from longwatch.measure.machine import server_machine
    from longwatch.measure.recording import Recorder
    from longwatch.measure.target import Target
    from longwatch.results.goals import Goals
    from longwatch.results.settings import Settings

    def is_given(name: str) -> bool:
        return getattr(context.get_parameter_source(name), "name", "") == "COMMANDLINE"

    endpoints = [Endpoint.parse(one, os.environ) for one in (url, url_b) if one is not None]
    if not (0 < timeout < math.inf and 0 <= wait < math.inf):
        raise EndpointError("--timeout needs a number of seconds above 0, and --wait one of at least 0")
    if not isinstance(fields := parse_json(extra_body or "{}"), dict):
        raise EndpointError("""--extra-body takes a JSON object, such as '{"temperature": 0.7}'""")
    flags.check_combinations(is_given, url_b)
    lengths = [None] if dataset or trace else flags.context_lengths(context_length, jobs)
    cells = flags.cells(lengths, concurrency, request_rate, time_scale, has_trace=trace is not None)
    goals = Goals.parse(",".join(goodput)) if goodput else Goals()
    settings = Settings.load(threshold=threshold) if url_b else Settings()
    sides = flags.Sides(len(endpoints))
    labels = sides.params(param or [])
    plan = Plan(
        cells=cells,
        jobs="" if dataset or trace else jobs or "",
        timeout_s=timeout,
        wait_s=wait,
        output_tokens=output_tokens,
        num_requests=requests,
        num_repeats=repeats if is_given("repeats") else None,
        max_concurrency=max_concurrency,
        shared_prefix=shared_prefix,
        turns=turns,
        turn_tokens=turn_tokens,
        chat=chat or any(endpoint.names_chat for endpoint in endpoints),
        ignore_eos=ignore_eos,
        seed=seed,
        extra_body=fields,
        recorded=flags.recorded(dataset, trace, requests, length_scale),
        overrides_lengths=is_given("output_tokens"),
        goals=goals,
    )
    servers = []
    for side, endpoint in enumerate(endpoints):
        own_pid, page = sides.repeated(pid, "--pid")[side], sides.repeated(metrics_url, "--metrics-url")[side]
        target = Target.named(project, sides.split(commit, "--commit")[side], repo, db)
        host, is_local = sides.split(machine, "--machine")[side], endpoint.is_local and not remote
        server = Server(
            endpoint,
            replace(plan, model=sides.split(model, "--model")[side], labels=labels[side]),
            memory=None if own_pid is None else ServerMemory(own_pid),
            metrics_page=None if page in (None, "none") else endpoint.page(page),
            reads_metrics=page != "none",
            target=target,
            recorder=Recorder(db, "load", server_machine(host, is_local=is_local)) if target else None,
        )
        servers.append(server)
    if not run_load(servers, settings, output_format, print):
        raise Exit(1)
