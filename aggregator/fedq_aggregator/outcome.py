"""The few lines that a command prints when its job is done."""

from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

_LISTED_SITES = 12


def describe_outcome(summary: Mapping[str, Any], out: Path) -> str:
    trained = summary["model_sha256"] is not None
    lines = [f"Wrote {out / ('model.safetensors' if trained else 'results.tsv')}"]
    if trained:
        updates = summary["updates"]
        lines[0] += f": version {summary['version']}, from {sum(updates.values())} updates"
        if len(updates) <= _LISTED_SITES:
            lines[0] += f" ({', '.join(f'{name} {count}' for name, count in updates.items())})"
    else:
        lines += _findings(summary)
    if spent := [each for each in (summary["epsilon"] or {}).values() if each is not None]:
        lines.append(f"No site spent more than ε = {max(spent):.2f}")
    if metrics := summary["metrics"]:
        found = (f"{name} {value:.4g}" for name, value in metrics.items() if name != "version")
        lines.append(f"Evaluation: {', '.join(found)}")
    causes = summary.get("failures", {})
    for name, state in summary["left"].items():
        lines.append(f"Site {name} {state} before the end. {causes.get(name, '')}".rstrip())
    return "\n".join(lines)


def _findings(summary: Mapping[str, Any]) -> Iterator[str]:
    inflation = "" if summary["lambda"] is None else f", λ = {summary['lambda']:.3f}"
    yield (
        f"{summary['variants']:,} variants from {len(summary['sites'])} sites: "
        f"{summary['significant']:,} with p < 5e-8{inflation}"
    )
    if withheld := summary["withheld"]:
        yield f"Withheld: {', '.join(f'{count:,} {why}' for why, count in withheld.items())}"
