"""`longwatch load`."""

import math
import os
import re
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Exit, Option

from longwatch.benchmarks.job_range import job_range
from longwatch.cli.options import Db, Format, Jobs, ReportFormat
from longwatch.measure.load.errors import EndpointError

_MAX_TOKENS = 2**24
_MAX_LOAD = 100_000
_MIN_RATE = 0.0001

_Lists = list[str] | None


def _list(text: str) -> Any:
    return Option(metavar="N,N,...", help=text)


def _count(text: str, least: int = 1, most: int = _MAX_TOKENS) -> Any:
    return Option(metavar="N", min=least, max=most, help=text)


def load(
    url: Annotated[str, Argument(metavar="URL", help="The server, such as http://127.0.0.1:8000.")],
    model: Annotated[
        str | None, Option(envvar="LONGWATCH_MODEL", metavar="NAME", help="Default: the server's only model.")
    ] = None,
    context_length: Annotated[_Lists, _list("Prompt lengths in the server's tokens. Default: 128,512.")] = None,
    concurrency: Annotated[
        _Lists, _list("Numbers of clients that each wait for their answer. Default: 1, without --request-rate.")
    ] = None,
    request_rate: Annotated[_Lists, _list("Poisson arrivals a second, whatever the server does.")] = None,
    max_concurrency: Annotated[
        int | None, _count("At a request rate, hold back requests beyond this many. Their wait counts.", 1, _MAX_LOAD)
    ] = None,
    jobs: Jobs = None,
    output_tokens: Annotated[int, _count("Tokens in each answer.")] = 32,
    requests: Annotated[
        int | None, _count("Requests a repeat. Default: 2 a client, or 10 seconds of arrivals and at least 8.")
    ] = None,
    repeats: Annotated[int, _count("How often each cell is measured.", 1, 1000)] = 5,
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
        int | None, Option("--pid", metavar="PID", help="Record the memory of this process and its children.")
    ] = None,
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
    """
    from longwatch.measure.load.address import Endpoint
    from longwatch.measure.load.answer import parse_json
    from longwatch.measure.load.memory import ServerMemory
    from longwatch.measure.load.plan import LoadCell, Plan
    from longwatch.measure.load.report import render_load
    from longwatch.measure.load.run import run_load
    from longwatch.measure.machine import server_machine
    from longwatch.measure.recording import Recorder
    from longwatch.measure.target import Target

    endpoint = Endpoint.parse(url, os.environ)
    if not (0 < timeout < math.inf and 0 <= wait < math.inf):
        raise EndpointError("--timeout needs a number of seconds above 0, and --wait one of at least 0")
    lengths = _whole_numbers(context_length or ["128,512"], "--context-length", _MAX_TOKENS)
    lengths = lengths[job_range(jobs, lengths)] if jobs else lengths
    rates = _rates(request_rate or [])
    clients = _whole_numbers(concurrency or ([] if rates else ["1"]), "--concurrency", _MAX_LOAD)
    traffic = [*((count, None) for count in clients), *((None, rate) for rate in rates)]
    if not isinstance(fields := parse_json(extra_body or "{}"), dict):
        raise EndpointError("""--extra-body takes a JSON object, such as '{"temperature": 0.7}'""")
    plan = Plan(
        cells=tuple(LoadCell(length, count, rate) for length in lengths for count, rate in traffic),
        jobs=jobs or "",
        model=model,
        timeout_s=timeout,
        wait_s=wait,
        output_tokens=output_tokens,
        num_requests=requests,
        num_repeats=repeats,
        max_concurrency=max_concurrency,
        shared_prefix=shared_prefix,
        turns=turns,
        turn_tokens=turn_tokens,
        chat=chat or endpoint.names_chat,
        ignore_eos=ignore_eos,
        seed=seed,
        extra_body=fields,
    )
    memory = None if pid is None else ServerMemory(pid)
    target = Target.named(project, commit, repo, db)
    is_local = endpoint.is_local and not remote
    recorder = Recorder(db, "load", server_machine(machine, is_local=is_local)) if target else None
    if not run_load(endpoint, plan, memory, target, recorder, lambda cells: print(render_load(cells, output_format))):
        raise Exit(1)


def _items(lists: list[str]) -> list[str]:
    return [item.strip() for text in lists for item in text.split(",")]


def _whole_numbers(lists: list[str], flag: str, most: int) -> list[int]:
    numbers = set()
    for item in _items(lists):
        match = re.fullmatch(r"([1-9][0-9]{0,8})([km]?)", item.lower())
        number = int(match[1]) * {"": 1, "k": 2**10, "m": 2**20}[match[2]] if match else 0
        if not 0 < number <= most:
            raise EndpointError(
                f"{flag} takes whole numbers from 1 to {most} between commas, such as 64,512,4K, and not {item!r}"
            )
        numbers.add(number)
    return sorted(numbers)


def _rates(lists: list[str]) -> list[float]:
    for item in _items(lists):
        if not re.fullmatch(r"[0-9]*\.?[0-9]+", item) or not _MIN_RATE <= float(item) <= _MAX_LOAD:
            raise EndpointError(
                f"--request-rate takes requests a second between commas, such as 0.5,1,2, and not {item!r}; "
                "to send as fast as the server answers, use --concurrency"
            )
    return sorted(set(map(float, _items(lists))))
