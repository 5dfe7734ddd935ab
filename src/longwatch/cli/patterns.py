"""`longwatch patterns search`: writes a pattern file for `attn_type="minference"`."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option, Typer

from longwatch.measure.console import say

patterns = Typer(help="Pattern files for the minference attention type.", rich_markup_mode=None)


@patterns.command()
def search(
    model: Annotated[str, Argument(metavar="MODEL", help="A hub name, a folder or builtin:NAME.")],
    output: Annotated[Path, Option(metavar="FILE", help="The pattern file to write. It must not exist.")],
    length: Annotated[
        int | None, Option(metavar="N", help="The prompt's tokens. By default 32,768, or the model's most if less.")
    ] = None,
    budget: Annotated[int, Option(metavar="N", min=256, help="The keys that a query may attend to.")] = 2048,
    prompt_file: Annotated[
        Path | None, Option(metavar="FILE", help="UTF-8 text like your prompts. By default, English prose.")
    ] = None,
    device: Annotated[str, Option(metavar="NAME", help="auto, cpu, cuda or cuda:N.")] = "auto",
) -> None:
    """Choose each head's pattern on one long prompt. Run the same command again to resume."""
    from longwatch.benchmarks.prose import prose
    from longwatch.engine.patterns.resumable import search_to_file

    kept = search_to_file(model, output, length, budget, prompt_file, prose, device, say)
    say(f"Wrote {output}. Its heads keep {kept:.1%} of the attention.")
