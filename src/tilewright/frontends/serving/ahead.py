"""Plans and builds, before any call, every kernel that the declared ranges need."""

import warnings
from itertools import islice

from rich.console import Console
from rich.progress import Progress

from tilewright.frontends.serving.ports import Declared
from tilewright.frontends.serving.server import Server
from tilewright.runtime.executable import sources_of
from tilewright.runtime.machines import device_of, is_present, linker_of

# Past these, the plans hang on exact sizes, and there would be one for every shape.
_MOST_REGIONS, _MOST_VARIANTS = 32, 4096


def build_ahead(server: Server, declared: Declared) -> None:
    stages, layouts, console = server.stages, declared.largest(), Console(stderr=True)
    names = [name for name in stages.source.alive_at(0) if name in layouts]
    calls, variants, covered = declared.calls(names), {}, 0
    with Progress(console=console, transient=True, disable=not console.is_terminal) as progress:
        task = progress.add_task("Planning", total=len(calls))
        for stage, own in islice(stages.cover({name: layouts[name] for name in names}, calls), _MOST_REGIONS):
            variants[stage] = list(islice(stage.kernels.cover(own), _MOST_VARIANTS))
            covered += len(own)
            progress.update(task, completed=covered)
        sources = sources_of(variant for own in variants.values() for variant in own)
        task = progress.add_task("Compiling", total=len(sources))
        linker_of(stages.machine).compile_all(sources, stages.machine, lambda count: progress.advance(task, count))
        if is_present(stages.machine):
            for stage in progress.track(variants, description="Loading"):
                server.executable(stage, device_of(stages.machine)).link(variants[stage])
    if len(variants) == _MOST_REGIONS or any(len(own) == _MOST_VARIANTS for own in variants.values()):
        warnings.warn(f"{stages.source.title} is planned for exact sizes, so most will be as they come", stacklevel=5)
    elif any(stage.stop < stages.source.length for stage in variants):
        warnings.warn(f"what follows the host's first step in {stages.source.title} is built by a call", stacklevel=5)
