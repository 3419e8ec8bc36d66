"""Whole runs on ONNX Runtime, with only some of its graph optimizers."""

from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import onnx

OPTIMIZERS = """
    Level1_RuleBasedTransformer
    EliminateIdentity EliminateSlice UnsqueezeElimination EliminateDropout ExpandElimination CastElimination
    CastChainElimination PreShapeNodeElimination NoopElimination DivMulFusion FuseReluClip GemmSumFusion
    GemmTransposeFusion NotWhereFusion ConvAddFusion ConvMulFusion ConvBNFusion Pad_Fusion
    MatMul_BatchNormalization_Fusion LabelEncoderFusion DoubleQDQPairsRemover
    ConstantSharing CommonSubexpressionElimination ConstantFolding MatMulAddFusion ReshapeFusion
    SliceConcatToSpaceToDepthFusion GeluFusionL1 LayerNormFusionL1 QDQPropagationTransformer WeightBiasQuantization
    WhereDummyDq TransposeOptimizer Level2_RuleBasedTransformer ClipQuantRewrite ReluQuantRewrite
    TransposeOptimizer_CPUExecutionProvider QDQS8ToU8Transformer DQMatMulNBitsFusion QDQSelectorActionTransformer
    GemmActivationFusion MatMulIntegerToFloatFusion DynamicQuantizeMatMulFusion ConvActivationFusion GeluFusionL2
    LayerNormFusionL2 SimplifiedLayerNormFusion AttentionFusion EmbedLayerNormFusion GatherSliceToSplitFusion
    GatherToSliceFusion MatmulTransposeFusion BiasGeluFusion GroupQueryAttentionFusion SkipLayerNormFusion
    BiasSkipLayerNormFusion FastGeluFusion QuickGeluFusion SwiGluFusion GeluApproximation BiasSoftmaxFusion
    BiasDropoutFusion MatMulScaleFusion MatMulActivationFusion Avx2WeightS8ToU8Transformer MatMulNBitsFusion
    GroupQueryAttentionPreNormFusion QDQFinalCleanupTransformer NchwcTransformer NhwcTransformer
    ConvAddActivationFusion FuseFp16InitializerToFp32NodeTransformer
""".split()  # noqa: SIM905
"""The names that `disabled_optimizers` takes, in the order of their passes. ONNX Runtime has no way to list them.

A pass that holds rules stands before them. A search that enables ever more of the list then meets the rule, and meets
the pass only for a rule that is not listed.
"""


class WholeRuns:
    """The user's options cannot be copied, so those that a run changes are put back after it."""

    def __init__(self, model: Path | onnx.ModelProto, feed: Mapping[str, Any], options: Any, provider: str) -> None:
        self._model, self._feed, self._options, self._provider = model, feed, options, provider

    def run(
        self, disabled: Collection[str] | None = (), save: Path | None = None, marked: Sequence[str] = ()
    ) -> dict[str, Any]:
        """The outputs, and the variables in `marked`. With `disabled=None` nothing at all is optimized."""
        import onnxruntime

        from opstep.runtime.dialects.onnx.ort_providers import lock_of, new_session

        changes: dict[str, Any] = {"optimized_model_filepath": str(save or ""), "enable_profiling": False}
        if disabled is None:
            changes["graph_optimization_level"] = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
        with self._changed(log_severity_level=4, **changes):
            source = self._source(marked)
            session = new_session(source, self._provider, self._options, disabled_optimizers=disabled or ())
        names = [output.name for output in session.get_outputs()]
        with lock_of(self._provider):
            return dict(zip(names, session.run(names, dict(self._feed)), strict=True))

    def _source(self, marked: Sequence[str]) -> str | bytes:
        if not marked:
            return str(self._model) if isinstance(self._model, Path) else self._model.SerializeToString()
        model = onnx.ModelProto()
        model.CopyFrom(onnx.load(self._model) if isinstance(self._model, Path) else self._model)
        present = {output.name for output in model.graph.output}
        model.graph.output.extend(onnx.ValueInfoProto(name=name) for name in marked if name not in present)
        return bytes(model.SerializeToString())

    @contextmanager
    def _changed(self, **changes: Any) -> Iterator[None]:
        before = {name: getattr(self._options, name) for name in changes}
        try:
            for name, value in changes.items():
                setattr(self._options, name, value)
            yield
        finally:
            for name, value in before.items():
                setattr(self._options, name, value)
