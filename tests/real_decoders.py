"""SmolLM2 as a decoder with a cache, in float32 and with 4-bit weights. Both are kept in the real models' cache."""

import numpy as np
import onnxruntime

from tests.real_models import cached

SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"


def smollm_module():
    import torch
    from transformers import AutoModelForCausalLM

    return AutoModelForCausalLM.from_pretrained(SMOLLM, attn_implementation="eager", dtype=torch.float32).eval()


def smollm_tokenizer():
    from huggingface_hub import hf_hub_download
    from tokenizers import Tokenizer

    return Tokenizer.from_file(hf_hub_download(SMOLLM, "tokenizer.json"))


def export_decoder(model, path):
    """Write a causal transformers model with the inputs and outputs of Optimum's exports."""
    import torch
    from transformers import DynamicCache

    config = model.config

    class WithCache(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.lm = model

        def forward(self, input_ids, attention_mask, position_ids, *past):
            cache = DynamicCache()
            for layer in range(config.num_hidden_layers):
                cache.update(past[2 * layer], past[2 * layer + 1], layer)
            count, total = input_ids.shape[1], attention_mask.shape[1]
            causal = torch.arange(total) <= torch.arange(total - count, total)[:, None]
            visible = causal[None, None] & (attention_mask[:, None, None, :] > 0)
            mask = torch.where(visible, 0.0, torch.finfo(torch.float32).min)
            result = self.lm(input_ids, mask, position_ids, cache, use_cache=True)
            return result.logits, *(part for kept in cache.layers for part in (kept.keys, kept.values))

    parts = [f"{layer}.{part}" for layer in range(config.num_hidden_layers) for part in ("key", "value")]
    inputs = {"input_ids": {1: "count"}, "attention_mask": {1: "total"}, "position_ids": {1: "count"}}
    inputs |= {f"past_key_values.{part}": {2: "past"} for part in parts}
    outputs = {"logits": {1: "count"}} | {f"present.{part}": {2: "total"} for part in parts}
    caches = [torch.zeros(1, config.num_key_value_heads, 3, config.head_dim) for _ in parts]
    example = (torch.tensor([[1, 2]]), torch.ones(1, 5, dtype=torch.int64), torch.tensor([[3, 4]]), *caches)
    names = {"input_names": list(inputs), "output_names": list(outputs), "dynamic_axes": inputs | outputs}
    torch.onnx.export(WithCache().eval(), example, path, dynamo=False, opset_version=17, **names)


def smollm():
    return cached("smollm2", lambda folder: export_decoder(smollm_module(), folder / "model.onnx")) / "model.onnx"


def smollm_4bit():
    def quantize(folder):
        import onnx
        from onnxruntime.quantization.matmul_nbits_quantizer import MatMulNBitsQuantizer

        quantizer = MatMulNBitsQuantizer(onnx.load(smollm()), block_size=32, accuracy_level=4)
        quantizer.process()
        onnx.save(quantizer.model.model, folder / "model.onnx")

    return cached("smollm2-4bit", quantize) / "model.onnx"


def unoptimised(path):
    """An ONNX Runtime session on one thread."""
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(path, options)


def plain_generation(session, prompt, count):
    """Greedy tokens from a plain loop over an ONNX Runtime session of `export_decoder`'s layout."""
    inputs = session.get_inputs()[3:]
    caches = [np.zeros((1, cache.shape[1], 0, cache.shape[3]), np.float32) for cache in inputs]
    names, ids, past = [cache.name for cache in inputs], list(prompt), 0
    for _ in range(count):
        feed = {"input_ids": np.array([ids[past:]]), "attention_mask": np.ones((1, len(ids)), np.int64)}
        feed["position_ids"] = np.arange(past, len(ids))[None]
        logits, *caches = session.run(None, feed | dict(zip(names, caches, strict=True)))
        past = len(ids)
        ids.append(int(logits[0, -1].argmax()))
    return ids[len(prompt) :]
