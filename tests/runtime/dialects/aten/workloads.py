"""Calls of real models, for tests and benchmarks. Each gives a function, its arguments and the model."""

import torch
from transformers import GPT2LMHeadModel, ResNetForImageClassification, ViTForImageClassification


def distilgpt2():
    return GPT2LMHeadModel.from_pretrained("distilbert/distilgpt2")


def token_ids(batch, length):
    return torch.randint(50257, (batch, length))


def gpt2_forward(batch=1, length=16):
    model = distilgpt2().eval()
    return torch.no_grad()(lambda ids: model(ids).logits), [token_ids(batch, length)], model


def gpt2_training(batch=1, length=16):
    """With dropout and AdamW."""
    model = distilgpt2().train()
    optimizer = torch.optim.AdamW(model.parameters(), 1e-4)

    def step(ids):
        optimizer.zero_grad()
        loss = model(ids, labels=ids).loss
        loss.backward()
        optimizer.step()
        return loss

    return step, [token_ids(batch, length)], model


def gpt2_generation(length=8, tokens=8):
    """Sampling, with a key-value cache."""
    model = distilgpt2().eval()

    def generate(ids):
        options = {"max_new_tokens": tokens, "min_new_tokens": tokens, "do_sample": True, "pad_token_id": 50256}
        mask = torch.ones_like(ids)
        result = model.generate(ids, attention_mask=mask, output_logits=True, return_dict_in_generate=True, **options)
        return {"sequences": result.sequences, "logits": result.logits}

    return generate, [token_ids(1, length)], model


def classifier_training(model, batch, side, autocast, **options):
    optimizer = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)

    def step(images, labels):
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
            result = model(images, labels=labels, **options)
        result.loss.backward()
        optimizer.step()
        return result

    return step, [torch.randn(batch, 3, side, side), torch.randint(1000, (batch,))], model


def resnet_training(batch=2, side=64):
    model = ResNetForImageClassification.from_pretrained("microsoft/resnet-50").train()
    return classifier_training(model, batch, side, autocast=False)


def vit_training(batch=1, side=32):
    """Under bfloat16 autocast. The image is small, since a CPU without AVX-512 takes minutes for a full one."""
    model = ViTForImageClassification.from_pretrained("google/vit-base-patch16-224").train()
    return classifier_training(model, batch, side, autocast=True, interpolate_pos_encoding=True)
