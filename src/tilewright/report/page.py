"""The report: one HTML file that needs nothing else."""

from collections.abc import Mapping, Sequence

from tilewright.planning.search import Decision
from tilewright.report.drawing import WIDTH, Figure
from tilewright.report.figures import decision_figures
from tilewright.report.glossary import meaning
from tilewright.report.text import explain


def page(explanation: str, figures: Sequence[Figure], sources: Mapping[str, str], choices: Sequence[str] = ()) -> str:
    """The explanation's first line is the title, and the rest of its first paragraph the summary."""
    from jinja2 import Environment, PackageLoader, StrictUndefined

    loader = PackageLoader(__package__, ".")
    environment = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    (title, *summary), *sections = (paragraph.splitlines() for paragraph in explanation.strip().split("\n\n"))
    drawn = [figure for figure in figures if figure.boxes]
    return environment.get_template("page.html").render(
        title=title,
        choices={setting: meaning(setting) for setting in choices},
        summary=summary,
        sections=sections,
        figures=drawn,
        sources=sources,
        width=WIDTH,
    )


def decision_page(decision: Decision, runs: int, sources: Mapping[str, str]) -> str:
    explanation = explain(decision, runs, is_drawn=True)
    return page(explanation, decision_figures(decision), sources, decision.schedule.choices.settings)
