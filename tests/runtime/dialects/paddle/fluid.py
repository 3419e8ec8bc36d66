"""Writing a ProgramDesc op by op, for ops that have lost their Python API. This file runs in Paddle 2's environment."""

import paddle


class Fluid:
    def __init__(self):
        self.program = paddle.static.Program()
        self.block = self.program.global_block()
        self.inputs, self.weights = [], {}

    def data(self, name, shape, dtype="float32", lod_level=0):
        with paddle.static.program_guard(self.program):
            self.inputs.append(paddle.static.data(name, shape, dtype, lod_level=lod_level))
        return self.inputs[-1]

    def weight(self, name, array):
        self.weights[name] = array
        return self.block.create_var(name=name, shape=array.shape, dtype=array.dtype, persistable=True)

    def op(self, op_type, name, inputs, outputs="Out", **attrs):
        """The first output gets the name, and is returned. A slot that is listed again gets one more variable."""
        made = {}
        for slot in outputs.split():
            suffix = f".{slot}{len(made.get(slot, ())) or ''}" if made else ""
            made.setdefault(slot, []).append(self.block.create_var(name=name + suffix, dtype="float32"))
        self.block.append_op(type=op_type, inputs=inputs, outputs=made, attrs=attrs)
        return self.block.var(name)
