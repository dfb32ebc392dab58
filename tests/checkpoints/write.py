"""Has the real tools write the tiny checkpoints in this folder again, on a CPU: python write.py [NAME ...]

Beside each, expected.pt holds tokens, and the logits that Transformers gives for them in fp32 from the weights as the
tool itself dequantises them. `--model NAME --out FOLDER` does the same for a real model.

Install with --no-deps: llmcompressor==0.15.0 compressed-tensors==0.20.1 auto-round==0.16.1 auto-gptq==0.7.1
nvidia-modelopt==0.49.0; and then loguru, datasets, py-cpuinfo, nvidia-ml-py, omegaconf and pulp. Later releases of
compressed-tensors have no activation order, so ct-act-order is written only when it is named, and needs 0.13.0.
"""

import argparse
import importlib.metadata
import json
import runpy
import shutil
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import torch
import transformers
from safetensors.torch import load_file, save_file

TINY = {"vocab_size": 64, "hidden_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2, "head_dim": 64}
TINY |= {"num_key_value_heads": 1, "max_position_embeddings": 256, "initializer_range": 0.15, "eos_token_id": None}
MODELS = {
    "dense": ("llama", {"intermediate_size": 192, "attention_bias": True, "tie_word_embeddings": True}),
    "moe": ("qwen3_moe", {"num_experts": 3, "num_experts_per_tok": 2, "moe_intermediate_size": 64}),
}
TOKENS = torch.randint(64, (1, 16), generator=torch.Generator().manual_seed(0))
LEFT = ["lm_head", "re:.*mlp.gate$"]


def tiny(kind):
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(MODELS[kind][0], **TINY, **MODELS[kind][1])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for name, values in model.named_parameters():
        if values.ndim == 1:
            values.data.normal_(name.endswith("weight"), 0.2)
    return model


def load(source, **options):
    return transformers.AutoModelForCausalLM.from_pretrained(source, **options)


def tokenizer():
    return transformers.AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")


# Each writer takes the model's folder or name, the folder to write and the size of a group. It returns the function
# that dequantises a module, from its name and its tensors.


def llm_compressor(source, out, group, presets, static=False):
    """presets: for each target, a preset's name, and then "alone" for no activations' scheme or "by row"."""
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationScheme, preset_name_to_scheme
    from compressed_tensors.utils.match import match_targets
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    groups = {}
    for target, preset in presets.items():
        groups[f"group_{len(groups)}"] = scheme = preset_name_to_scheme(preset.split()[0], [target])
        if preset.startswith("W4"):
            scheme.weights.group_size = group
        if preset.endswith("alone"):
            scheme.input_activations = None
        if preset.endswith("by row"):
            scheme.weights = type(scheme.weights)(num_bits=scheme.weights.num_bits, strategy="channel")
    batches = torch.utils.data.DataLoader([{"input_ids": TOKENS[0]}])
    data = {"dataset": batches, "pipeline": "basic"} if static else {}
    recipe = QuantizationModifier(config_groups=groups, ignore=LEFT)
    oneshot(model=source, processor=tokenizer(), output_dir=str(out), recipe=recipe, **data)
    saved = json.loads((out / "config.json").read_text())["quantization_config"]["config_groups"].values()
    schemes = {each["targets"][0]: QuantizationScheme(**each) for each in saved}

    def dequantize(name, tensors):
        scheme = schemes[match_targets(name, torch.nn.Linear(1, 1), schemes)[0]]
        return BaseCompressor.get_value_from_registry(scheme.format).decompress(tensors, scheme)["weight"]

    return dequantize


def through(layer_class, group, name, tensors):
    layer = layer_class(4, group, len(tensors["g_idx"]), tensors["scales"].shape[1], False)
    for role in layer.state_dict():
        setattr(layer, role, tensors[role])
    return layer(torch.eye(len(tensors["g_idx"]))).T


def auto_round(source, out, group, format, **options):
    from auto_round import AutoRound
    from auto_round.export.export_to_awq.utils import dequantize_gemm
    from auto_round_extension.torch.qlinear_torch_zp import QuantLinear
    from compressed_tensors.quantization import QuantizationArgs, dequantize

    options = {"scheme": "FP8_BLOCK"} if format == "fp8" else {"scheme": "W4A16", "group_size": group} | options
    with tempfile.TemporaryDirectory() as folder:
        tool = AutoRound(load(source), tokenizer(), iters=0, disable_opt_rtn=True, device_map="cpu", **options)
        tool.quantize_and_save(folder, format=format)
        shutil.copytree(next(Path(folder).rglob("config.json")).parent, out)
    if format == "fp8":  # auto-round's own would round the scales to bf16
        blocks = QuantizationArgs(type="float", strategy="block", block_structure=[128, 128])
        return lambda _, tensors: dequantize(tensors["weight"], tensors["weight_scale_inv"], args=blocks)
    if format == "auto_awq":
        return lambda _, tensors: dequantize_gemm(*map(tensors.get, ("qweight", "qzeros", "scales")), 4, group).T
    return lambda name, each: through(QuantLinear, len(each["g_idx"]) // len(each["scales"]), name, each)


def modelopt(source, out, group):
    import modelopt.torch.quantization as quantization
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight

    recipe = quantization.update_quant_cfg_with_kv_cache_quant(
        quantization.FP8_DEFAULT_CFG, quantization.FP8_KV_CFG["quant_cfg"]
    )
    export_hf_checkpoint(quantization.quantize(load(source), recipe, lambda model: model(TOKENS)), export_dir=out)
    return lambda _, tensors: from_quantized_weight(tensors["weight"], tensors["weight_scale"], "fp8", torch.float32)


def in_activation_order(source, out, group, pack, settings, head=False):
    """The tools' own searches need a GPU, so they get random orders to pack. Layers with one input have one order."""
    load(source).save_pretrained(out)
    stored, orders, dense = {}, {}, load_file(out / "model.safetensors")
    if head:
        dense.setdefault("lm_head.weight", dense["model.embed_tokens.weight"])
    for key, weight in dense.items():
        if not key.endswith("proj.weight") and not (head and key == "lm_head.weight"):
            stored[key] = weight.clone()
            continue
        reader = key if key.endswith(("o_proj.weight", "down_proj.weight")) else key.rsplit(".", 2)[0]
        order = orders.setdefault(reader, torch.randperm(weight.shape[1]))
        groups = weight[:, order].float().unflatten(1, (-1, group))
        scales = ((groups.amax(-1) - groups.amin(-1)) / 13).half()  # room for rounding, and for a zero point above 0
        zeros = (1 - groups.amin(-1) / scales).round()
        packed = pack(weight, scales, zeros, (order.argsort() // group).int())
        stored |= {key.removesuffix("weight") + role: tensor.contiguous() for role, tensor in packed.items()}
    save_file(stored, out / "model.safetensors", {"format": "pt"})
    config = json.loads((out / "config.json").read_text()) | {"quantization_config": settings}
    (out / "config.json").write_text(json.dumps(config, indent=2))


def auto_gptq(source, out, group):
    path = importlib.metadata.distribution("auto-gptq").locate_file("auto_gptq/nn_modules/qlinear/qlinear_cuda.py")
    layer_class = runpy.run_path(str(path))["QuantLinear"]  # the package does not import under Transformers 5

    def pack(weight, scales, zeros, g_idx):
        linear = torch.nn.Linear(*weight.shape[::-1], bias=False, dtype=torch.float16)
        linear.weight.data.copy_(weight)
        (layer := layer_class(4, group, *weight.shape[::-1], False)).pack(linear, scales, zeros, g_idx)
        return layer.state_dict()

    settings = {"quant_method": "gptq", "bits": 4, "group_size": group, "desc_act": True, "sym": False}
    in_activation_order(source, out, group, pack, settings | {"lm_head": True}, head=True)
    return partial(through, layer_class, group)


def old_compressed_tensors(source, out, group):
    from compressed_tensors import PackedQuantizationCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationConfig, QuantizationScheme

    weights = QuantizationArgs(num_bits=4, strategy="group", group_size=group, symmetric=False, actorder="group")
    tool, groups = PackedQuantizationCompressor(), {"group_0": QuantizationScheme(targets=["Linear"], weights=weights)}

    def pack(weight, scales, zeros, g_idx):
        packed = tool.compress_weight(weight.float(), scales.float(), weights, (zeros - 8).to(torch.int8), g_idx)
        return packed | {"weight_scale": scales, "weight_g_idx": g_idx}

    settings = QuantizationConfig(config_groups=groups, format="pack-quantized", ignore=LEFT).model_dump(mode="json")
    in_activation_order(source, out, group, pack, settings)
    return lambda _, tensors: tool.decompress_weight(tensors, weights)


def preset(name, **options):
    return partial(llm_compressor, presets={"Linear": name}, **options)


MIXED = {"re:.*q_proj": "FP8_DYNAMIC alone", "re:.*(k|gate)_proj": "W8A16 by row", "re:.*down_proj": "W4A16 by row"}
DYNAMIC = {"model.layers.0.self_attn.k_proj": {"bits": 16}, "model.layers.0.self_attn.o_proj": {"group_size": 64}}
WRITERS = {  # and the tiny model that each is given
    "gptq": ("dense", partial(auto_round, format="auto_gptq")),
    "gptq-dynamic": ("moe", partial(auto_round, format="auto_gptq", sym=False, layer_config=DYNAMIC)),
    "gptq-act-order": ("dense", auto_gptq),
    "awq": ("moe", partial(auto_round, format="auto_awq", sym=False)),
    "fp8-block": ("dense", partial(auto_round, format="fp8")),
    "ct-w4a16": ("moe", preset("W4A16")),
    "ct-w4a16-asym": ("dense", preset("W4A16_ASYM")),
    "ct-mxfp4": ("moe", preset("MXFP4A16")),
    "ct-w8a8": ("moe", preset("W8A8")),
    "ct-fp8-static": ("dense", preset("FP8", static=True)),
    "ct-fp8-dynamic": ("moe", preset("FP8_DYNAMIC")),
    "ct-fp8-block": ("dense", preset("FP8_BLOCK")),
    "ct-mixed": ("dense", partial(llm_compressor, presets={"Linear": "W4A16"} | MIXED)),
    "modelopt": ("moe", modelopt),
    "ct-act-order": ("moe", old_compressed_tensors),
}


def expected_logits(out, dequantize):
    modules, dense = {}, {}
    for key, tensor in (item for file in out.glob("*.safetensors") for item in load_file(file).items()):
        module, _, role = key.rpartition(".")
        wide = tensor.is_floating_point() and tensor.itemsize > 1
        modules.setdefault(module, {})[role] = tensor.float() if wide else tensor
    for module, tensors in modules.items():
        if tensors.keys() & {"qweight", "weight_scale", "weight_scale_inv"}:
            tensors["weight"] = dequantize(module, tensors).float().contiguous()
        dense |= {f"{module}.{role}": tensors[role] for role in ("weight", "bias") if role in tensors}
    config = json.loads((out / "config.json").read_text())
    del config["quantization_config"]
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(config))
        save_file(dense, Path(folder, "model.safetensors"), {"format": "pt"})
        model, report = load(folder, dtype=torch.float32, output_loading_info=True)
        assert not report["missing_keys"], report
        return model(TOKENS).logits[0].detach()


def write(name, model, folder):
    (kind, writer), out = WRITERS[name], folder / name
    shutil.rmtree(out, ignore_errors=True)
    with tempfile.TemporaryDirectory() as source:
        tiny(kind).save_pretrained(source)
        dequantize = writer(model or source, out, 64 if model else 32)
    torch.save({"tokens": TOKENS[0], "logits": expected_logits(out, dequantize)}, out / "expected.pt")
    if model:
        transformers.AutoTokenizer.from_pretrained(model).save_pretrained(out)
    for file in () if model else out.iterdir():
        if file.name not in ("config.json", "model.safetensors", "expected.pt", "hf_quant_config.json"):
            file.unlink()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", default=list(WRITERS)[:-1])
    parser.add_argument("--model")
    parser.add_argument("--out", type=Path, default=Path(__file__).parent)
    arguments = parser.parse_args()
    with ProcessPoolExecutor(1, max_tasks_per_child=1) as pool:  # the tools patch Transformers, and so each other
        list(pool.map(partial(write, model=arguments.model, folder=arguments.out), arguments.names))
