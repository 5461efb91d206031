"""The page. It has no scripts, and its policy lets it load nothing."""

from collections.abc import Iterator
from pathlib import Path

from fedq_aggregator.report import training
from fedq_aggregator.report.lanes import lanes_of
from fedq_aggregator.report.markup import Markup, join, section, table, tag
from fedq_aggregator.report.records import Run
from fedq_aggregator.report.timeline import timeline

_HEAD = Markup(
    '<meta charset="utf-8">'
    "<meta http-equiv=Content-Security-Policy content=\"default-src 'none'; "
    "style-src 'unsafe-inline'\">"
    '<meta name="viewport" content="width=device-width, initial-scale=1">'
)
_KINDS = {
    "linear": "Linear regression",
    "logistic": "Logistic regression",
    "softmax": "Softmax regression",
    "mlp": "A neural network",
    "custom": "A custom model",
    "gwas": "A GWAS",
    "gwas-meta": "A GWAS meta-analysis",
}
_STATES = {"done": "Finished", "unfinished": "Unfinished", "failed": "Failed"}
_MOST_WARNINGS = 10


def page(run: Run) -> str:
    name, state = run.folder.resolve().name, run.summary.state
    style = Markup(Path(__file__).with_name("report.css").read_text(encoding="utf-8"))
    head = tag("head", _HEAD, tag("title", f"{name} · fedq report"), tag("style", style))
    heading = tag("h1", name, tag(f"span.state.{state}", _STATES[state]))
    header = tag("header", heading, tag("p.note", _subject(run)))
    main = tag("main", header, _warnings(run), *_findings(run), _details(run))
    return "<!doctype html>\n" + tag("html", head, tag("body", main), lang="en") + "\n"


def _subject(run: Run) -> str:
    setting = run.summary.setting
    words = _KINDS.get(str(setting("task", "kind")), "A federated job")
    if target := setting("task", "target") or setting("task", "trait"):
        words += f" of {target}"
    if least := setting("groups", "min_size"):
        unit = (
            "sums" if run.is_gwas else "pods" if setting("groups", "mode") == "pods" else "groups"
        )
        words += f", in masked {unit} of at least {least} sites"
    return f"{words}." + (f" A {run.mode} scenario." if run.mode else "")


def _warnings(run: Run) -> Markup:
    summary, said = run.summary, list(run.summary.warnings)
    if summary.state == "failed":
        said.insert(0, f"The job failed. {summary.cause or ''}")
    elif summary.state == "unfinished":
        said.insert(0, "The job had not ended. This page shows it as far as it had come.")
    said += [f"Site {name} {state} before the end." for name, state in summary.left.items()]
    if len(said) > _MOST_WARNINGS:
        said[_MOST_WARNINGS:] = [f"And {len(said) - _MOST_WARNINGS:,} more, in summary.json."]
    return tag("ul.warnings", *(tag("li", each) for each in said)) if said else join()


def _findings(run: Run) -> Iterator[Markup]:
    lanes = lanes_of(run)
    if run.is_gwas:
        from fedq_aggregator.report import gwas  # It needs polars and scipy.

        yield from (gwas.findings(run), timeline(run, lanes))
        return
    yield from (tag("div.cards", *training.cards(run)), timeline(run, lanes))
    if run.ledger:
        yield tag("div.pair", training.loss(run), training.staleness(run))
    yield training.sites(run, lanes)


def _details(run: Run) -> Markup:
    summary = run.summary
    rows = [
        (f"{name}.{key}", ", ".join(map(str, value)) if isinstance(value, list) else str(value))
        for name, settings in summary.job.items()
        if not run.is_gwas or name in ("task", "groups", "timing")
        for key, value in settings.items()
        if value not in (None, [], {})
    ]
    rows += [("Model SHA-256", summary.model_sha256)] if summary.model_sha256 else []
    rows += [("Bytes received from the sites", f"{sum(summary.received_bytes.values()):,}")]
    rows += [(f"Messages dropped: {why}", f"{count:,}") for why, count in summary.dropped.items()]
    listed = tag("details", tag("summary", "Show"), table(["Name", "Value"], rows))
    return section("Settings", "The job as it ran, with its defaults, and its traffic.", listed)
