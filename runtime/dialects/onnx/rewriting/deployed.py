"""Running a model as it will be deployed: whole, in ONNX Runtime, with the optimisations on."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeAlias

from opstep.runtime.dialects.onnx.rewriting.draft import Draft
from opstep.runtime.errors import UsageError

Run: TypeAlias = Callable[[dict[str, Any]], dict[str, Any]]


class RuntimeRefusal(UsageError):
    """Stands for any of ONNX Runtime's exceptions, which share no base but Exception."""

    def __init__(self, reason: object) -> None:
        super().__init__(str(reason).strip().partition("\n")[0])


def runner(model: Path | Draft, provider: str | None = None) -> Run:
    import onnxruntime

    from opstep.runtime.dialects.onnx.ort_providers import CPU, lock_of, new_session, plain_options

    options, provider = plain_options(), provider or CPU
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
    source: Any = model
    weights = {}
    if isinstance(model, Draft):
        bare, weights = model.copy(), {name: weight.numpy() for name, weight in model.held.items()}
        bare.drop_values(weights)
        source = bare.model
    try:
        session = new_session(source, provider, options, weights=weights)
    except Exception as error:
        raise RuntimeRefusal(error) from error
    names = [output.name for output in session.get_outputs()]

    def run(feed: dict[str, Any]) -> dict[str, Any]:
        try:
            with lock_of(provider):
                values = session.run(names, {name: value for name, value in feed.items() if value is not None})
        except Exception as error:
            raise RuntimeRefusal(error) from error
        return dict(zip(names, values, strict=True))

    return run
