"""Which engines to build, and the model directory for them. It needs none of NVIDIA's packages."""

from __future__ import annotations

from pathlib import Path

from headtally.backends.tensorrt.engine_files import PRECISIONS, EngineFile, get_model_argument
from headtally.errors import HeadtallyError
from headtally.files import write_file
from headtally.methods import get_method
from headtally.modelcard import (
    WEIGHTS_FILENAME,
    Model,
    ModelCard,
    open_model,
    stage_model_directory,
)


def resolve_precisions(model: Model, precision: str, has_real_images: bool = False) -> list[str]:
    """Return the precisions to try, in order. Real images allow measuring an unknown drift."""
    model.require_graphs()
    if precision == "auto":
        usable = [each for each in PRECISIONS if each in model.card.variants]
        return [each for each in usable if has_real_images or model.card.is_drift_acceptable(each)]
    if precision not in PRECISIONS:
        raise HeadtallyError(
            f"engines are built in fp16 or fp32; {precision} is for the CPU backends, which need "
            "no compiling"
        )
    if precision not in model.card.variants:
        raise HeadtallyError(
            f"this model has no {precision} graph; where PyTorch is installed, run: headtally "
            f"export {get_model_argument(model)} --precision {precision} --images DIR --output DIR"
        )
    return [precision]


def plan_engine_files(
    model: Model, precision: str, size: tuple[int, int] | None
) -> list[EngineFile]:
    check_fixed_size(card := model.card, size)
    is_dynamic = get_method(card.method).has_dynamic_size and not card.size
    graphs = card.variants[precision].hashes
    return [EngineFile(model, graph, precision, size if is_dynamic else None) for graph in graphs]


def check_fixed_size(card: ModelCard, size: tuple[int, int] | None) -> None:
    """Raise if the model's graphs are fixed to another size than `size`."""
    if size and card.size and size != card.size:
        raise HeadtallyError(
            "this model was exported for {}x{} only; omit --size, or export it again".format(
                *card.size
            )
        )


def copy_model(model: Model, directory: Path) -> Model:
    """Copy `model`, without its engines, into `directory`."""
    if directory.resolve() != model.directory.resolve():
        with stage_model_directory(directory) as staged:
            copy = Model(staged, model.card)
            for precision, variant in model.card.variants.items():
                for graph in variant.hashes:
                    write_file(
                        copy.graph_path(graph, precision), model.read_graph(graph, precision)
                    )
            if (model.directory / WEIGHTS_FILENAME).exists():  # optional on a deployment target
                write_file(staged / WEIGHTS_FILENAME, model.read_weights())
            copy.write_card()
    return open_model(directory)
