"""Stock models of transformers, timm and diffusers, with random weights, and a call of each.

A case is a model and a function that calls it, or its compiled form, and returns one tensor. On the CPU the batches are
smaller, and the large language models keep two layers.
"""

import os
from operator import itemgetter

import torch
import transformers

ON_GPU = os.environ.get("DEVICE", "cuda") == "cuda"
LLAMA_1B = {"hidden_size": 2048, "intermediate_size": 8192, "num_hidden_layers": 16, "vocab_size": 128256}
QUARTER_OF_LLAMA_8B = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 8, "vocab_size": 32000}
EFFICIENTNET_B0 = {"width_coefficient": 1.0, "depth_coefficient": 1.0, "image_size": 224, "hidden_dim": 1280}


def sized(on_gpu, on_cpu):
    return on_gpu if ON_GPU else on_cpu


def tokens(batch, length):
    return torch.randint(30000, (batch, length))


def images(*shape):
    return torch.randn(shape).contiguous(memory_format=torch.channels_last)


def vision(model, batch, result=itemgetter(0)):
    x, weights = images(sized(batch, 4), 3, 224, 224), next(model.parameters())
    return model.to(memory_format=torch.channels_last), lambda run: result(run(x.to(weights.dtype)))


def from_timm(name, on_cpu):
    """timm needs torchvision, which a CPU build of PyTorch may not load. There, `on_cpu` makes the same network."""
    if not ON_GPU:
        return vision(on_cpu(), 64)
    import timm

    return vision(timm.create_model(name), 64, result=lambda logits: logits)


def resnet50(batch):
    return vision(transformers.ResNetForImageClassification(transformers.ResNetConfig(num_labels=1000)), batch)


def efficientnet():
    model = transformers.EfficientNetModel(transformers.EfficientNetConfig(**EFFICIENTNET_B0))
    for layer in model.modules():  # with the library's own, the activations of a fresh model vanish
        if isinstance(layer, torch.nn.Conv2d | torch.nn.BatchNorm2d):
            layer.reset_parameters()
    return model


def vit():
    return transformers.ViTModel(transformers.ViTConfig())


def swin():
    return transformers.SwinModel(transformers.SwinConfig())


def bert():
    ids = tokens(sized(32, 4), 256)
    mask = (torch.arange(256) < torch.randint(20, 257, (len(ids), 1))).long()
    return transformers.BertModel(transformers.BertConfig()), lambda run: run(ids, attention_mask=mask)[0]


def gpt2(length):
    config = transformers.GPT2Config(use_cache=False, attn_pdrop=0, resid_pdrop=0, embd_pdrop=0)
    ids = tokens(sized(8, 1), sized(length, 256))
    return transformers.GPT2LMHeadModel(config), lambda run: run(ids, labels=ids if run.training else None)[0]


def whisper():
    config = transformers.WhisperConfig(d_model=768, encoder_layers=12, encoder_ffn_dim=3072, decoder_layers=1)
    config.encoder_attention_heads = config.decoder_attention_heads = 12
    encoder, x = transformers.WhisperModel(config).encoder, torch.randn(sized(8, 1), 80, 3000)
    return encoder, lambda run: run(x.to(encoder.dtype))[0]


def unet():
    import diffusers

    model = diffusers.UNet2DConditionModel(
        cross_attention_dim=1024, attention_head_dim=(5, 10, 20, 20), use_linear_projection=True, layers_per_block=1
    ).to(memory_format=torch.channels_last)
    x, step, text = images(2, 4, *[sized(64, 16)] * 2), torch.tensor([500]), torch.randn(2, 77, 1024)
    return model, lambda run: run(x.to(model.dtype), step, text.to(model.dtype), return_dict=False)[0]


def llama(sizes):
    layers = {} if ON_GPU else {"num_hidden_layers": 2}
    config = transformers.LlamaConfig(num_attention_heads=32, num_key_value_heads=8, **sizes | layers)
    return transformers.LlamaForCausalLM(config)


def experts():
    sizes = {"num_hidden_layers": 2, "num_experts": sized(128, 16), "vocab_size": 32000}
    return transformers.Qwen3MoeForCausalLM(transformers.Qwen3MoeConfig(**sizes, experts_implementation="grouped_mm"))


def prefill(model):
    ids = tokens(1, sized(2048, 256))
    return model, lambda run: run(ids, use_cache=False, logits_to_keep=1)[0]


def decode(batch):
    """One token, after a prompt that fills about a quarter of a static cache."""
    model, filled, caches = llama(LLAMA_1B), sized(500, 125), {}
    prompt, ids, position = tokens(batch, filled), tokens(batch, 1), torch.tensor([[filled]])

    def step(run):
        if model.dtype not in caches:
            caches[model.dtype] = transformers.StaticCache(config=model.config, max_cache_len=sized(2048, 512))
            model(prompt, past_key_values=caches[model.dtype], logits_to_keep=1)
        lengths = [layer.cumulative_length for layer in caches[model.dtype].layers]
        torch._foreach_zero_(lengths)
        torch._foreach_add_(lengths, filled)
        return run(ids, past_key_values=caches[model.dtype], position_ids=position)[0]

    return model, step


def training(model, forward):
    """Every gradient is computed, and that of the last layer but one is returned."""
    return model, lambda run: torch.autograd.grad(forward(run).float().square().mean(), [*model.parameters()])[-2]


CASES = {
    "resnet50": lambda: resnet50(32),
    "convnext": lambda: vision(transformers.ConvNextModel(transformers.ConvNextConfig(layer_scale_init_value=0.1)), 32),
    "efficientnet": lambda: from_timm("efficientnet_b0", efficientnet),
    "vit": lambda: from_timm("vit_base_patch16_224", vit),
    "swin": lambda: from_timm("swin_tiny_patch4_window7_224", swin),
    "bert": bert,
    "gpt2": lambda: gpt2(512),
    "whisper": whisper,
    "unet": unet,
    "experts": lambda: prefill(experts()),
    "prefill-1b": lambda: prefill(llama(LLAMA_1B)),
    "prefill-8b": lambda: prefill(llama(QUARTER_OF_LLAMA_8B)),
    "decode-1": lambda: decode(1),
    "decode-16": lambda: decode(16),
    "train-resnet": lambda: training(*resnet50(64)),
    "train-gpt2": lambda: training(*gpt2(1024)),
}


def build(name):
    """The case in fp32, with gradients on only if it trains."""
    torch.manual_seed(0)
    torch.set_grad_enabled(name.startswith("train"))
    with torch.device("cuda" if ON_GPU else "cpu"):
        model, call = CASES[name]()
    return model.train(torch.is_grad_enabled()), call
