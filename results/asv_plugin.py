"""The asv plugin: name it as ".longwatch.results.asv_plugin" in asv.conf.json, and results go to the database.

It wraps asv's internals, which is why asv is pinned exactly. It never imports torch.
"""


def setup() -> None:
    """asv calls this after it has parsed its arguments."""
    from longwatch.measure.asv.plugin import install

    install()
