"""The README and the page on scenarios, as they are written; and every link in the manual."""

import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from fedq_scenarios.generated.cohorts import site_data
from fedq_scenarios.scenario import parse_scenario
from support.command import FEDQ

ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]


def blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```$", (ROOT / page).read_text("utf-8"), re.M | re.S)


def run(script, folder):
    path = {"PATH": f"{Path(FEDQ).parent}:{os.environ['PATH']}"}
    done = subprocess.run(
        ["bash", "-euc", script], cwd=folder, env=os.environ | path, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    return done.stdout


def test_the_readmes_first_job(tmp_path):
    sites = [{"name": name} for name in ("north", "south", "east")]
    job = {"task": {"kind": "logistic", "target": "disease"}}
    site_data(parse_scenario({"job": job, "sites": sites}, tmp_path), tmp_path)
    said = run(blocks("README.md", "sh")[1], tmp_path)
    assert "prediction,probability" in said
    assert "ε counts this run alone" in said
    assert (tmp_path / "results" / "report.html").exists()


def test_the_page_on_scenarios(tmp_path):
    (tmp_path / "mine.toml").write_text(blocks("docs/scenarios.md", "toml")[0])
    said = run("".join(blocks("docs/scenarios.md", "sh")), tmp_path)
    assert "Reproduced" in said
    assert "this model is not private" in said
    assert json.loads((tmp_path / "mine" / "summary.json").read_text())["version"] >= 10


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_every_link_leads_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", h.lower()).replace(" ", "-") for h in headings]
