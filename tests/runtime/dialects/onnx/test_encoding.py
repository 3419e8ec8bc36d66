import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

from opstep.runtime.dialects.onnx.encoding import read_array, stored_size, write_tensor
from opstep.runtime.values.dtypes import ONNX_DTYPES, limits

CODES = [code for code, dtype in ONNX_DTYPES.items() if dtype.kind not in "Obc"]
SHAPES = [(), (0, 2), (1,), (2,), (3,), (5, 7)]
knows_narrow_types = pytest.mark.skipif(
    helper.tensor_dtype_to_np_dtype(onnx.TensorProto.BFLOAT16).name != "bfloat16",
    reason="this onnx has no narrow dtypes to check ours against",
)


def example(dtype, shape):
    ends = limits(dtype)
    low, high = max(float(ends.min), -100), min(float(ends.max), 100)
    return np.random.default_rng(0).uniform(low, high, shape[::-1]).astype(np.float32).astype(dtype).T


@pytest.mark.parametrize("code", CODES, ids=lambda code: ONNX_DTYPES[code].name)
def test_an_array_comes_back(code):
    for shape in SHAPES:
        array = example(ONNX_DTYPES[code], shape)
        proto = write_tensor(array)
        back = read_array(proto)
        assert (proto.data_type, len(proto.raw_data)) == (code, stored_size(array.dtype, shape))
        assert (back.dtype, back.shape) == (array.dtype, shape)
        assert back.astype(float).tolist() == array.astype(float).tolist()


@knows_narrow_types
def test_the_element_types_are_those_of_onnx():
    assert all(ONNX_DTYPES[code] == helper.tensor_dtype_to_np_dtype(code) for code in helper.get_all_tensor_dtypes())


@knows_narrow_types
@pytest.mark.parametrize("code", [code for code in CODES if code in helper.get_all_tensor_dtypes()])
def test_both_ways_of_storing_elements_agree_with_onnx(code):
    for shape in SHAPES:
        array = example(ONNX_DTYPES[code], shape)
        assert write_tensor(array, "w") == numpy_helper.from_array(array, "w")
        listed = helper.make_tensor("w", code, shape, array.reshape(-1))
        assert read_array(listed).tobytes() == numpy_helper.to_array(listed).tobytes()
