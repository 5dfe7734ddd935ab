"""The plain HTTP routes: health, CSV downloads, and the only one that writes."""

from collections.abc import Sequence

from flask import Flask, Response, redirect, request
from werkzeug.wrappers import Response as BaseResponse

from longwatch.dashboard.access import Access
from longwatch.dashboard.pages import PAGES
from longwatch.dashboard.snapshot import SnapshotCache
from longwatch.dashboard.view import View
from longwatch.results.alerts.triage import decide, is_as_listed
from longwatch.results.errors import DatabaseError, NoResultsError, ResultsError


def add_routes(
    server: Flask, snapshots: SnapshotCache, access: Access, prefix: str, script_hashes: Sequence[str]
) -> None:
    # The browser itself then refuses anything from elsewhere, and any script that found its way into the page.
    policy = (
        f"default-src 'self'; script-src 'self' {' '.join(script_hashes)}; style-src 'self' 'unsafe-inline'; "
        "img-src 'self' data:; font-src 'self' data:; base-uri 'none'; form-action 'none'; frame-ancestors 'self'"
    )

    @server.before_request
    def admit() -> BaseResponse | None:
        if request.endpoint != "health" and (refusal := access.read_refusal(request)):
            return _text(refusal, 403)
        is_page = request.endpoint == f"{prefix}<path:path>"
        # Links are relative, so a page must lie directly under the prefix.
        if (is_page and "/" in (name := request.path.removeprefix(prefix))) or (request.path == "/" != prefix):
            page = name.strip("/") if is_page and name.strip("/") in PAGES else ""
            return redirect(prefix + View(page, request.args).changed().removeprefix("./"))
        return None

    @server.after_request
    def protect(response: Response) -> Response:
        response.headers["Content-Security-Policy"] = policy
        response.headers["X-Content-Type-Options"] = "nosniff"
        return response

    @server.errorhandler(ResultsError)
    def explain(error: ResultsError) -> Response:
        return _text(str(error), 503 if isinstance(error, DatabaseError) else 400)

    def health() -> Response:
        try:
            snapshots.projects()
        except NoResultsError:
            return _text("ok, no results yet")
        except DatabaseError:
            return _text("the database cannot be read", 503)
        return _text("ok")

    for path in {"/healthz", f"{prefix}healthz"}:
        server.add_url_rule(path, view_func=health)

    @server.get(f"{prefix}<name>.csv")
    def download(name: str) -> Response:
        view = View("" if name == "regressions" else name, request.args.to_dict())
        if (page := PAGES.get(view.page)) is None:
            return _text("There is no such table.", 404)
        table = page.table(snapshots.snapshot(view.get("project")), view).filtered(view)
        # The byte order mark tells a spreadsheet that this is UTF-8.
        response = Response(table.to_csv().encode("utf-8-sig"), mimetype="text/csv")
        response.headers["Content-Disposition"] = f'attachment; filename="longwatch-{name}.csv"'
        return response

    @server.post(f"{prefix}triage")
    def triage() -> Response:
        if refusal := access.write_refusal(request):
            return _text(refusal, 403)
        match body := request.get_json(silent=True) or {}:
            case {"project": str(project), "alert": str(commit), "accepted": bool(accepted), "note": str(note)}:
                snapshot = snapshots.snapshot(project)
            case _:
                return _text("Send JSON with project, alert (its commit's hash), accepted and note.", 400)
        alert = next((one for one in snapshot.regressions.alerts if one.commit.hash == commit), None)
        if alert is None:
            return _text("New results have moved or withdrawn this alert. Reload the page.", 409)
        listed = _listed_kinds(body["kinds"]) if "kinds" in body else {}
        if not is_as_listed(alert, listed):
            return _text("New results have changed this alert since it was listed. Close this, and look again.", 409)
        decide(snapshot.store, alert, accepted=accepted, note=note, kinds=listed)
        return _text("ok")


def _listed_kinds(kinds: object) -> dict[str, tuple[int, float]]:
    listed = {}
    for entry in kinds if isinstance(kinds, list) else [kinds]:
        match entry:
            case {"kind": str(kind), "count": int(count), "size": int(size) | float(size)} if 0 <= size < 1e6:
                listed[kind] = count, float(size)
            case _:
                raise ResultsError("Send kinds as a list of objects with kind, count and size, or leave it out.")
    if not listed:
        raise ResultsError("Choose at least one kind.")
    return listed


def _text(message: str, status: int = 200) -> Response:
    return Response(message, status, mimetype="text/plain")
