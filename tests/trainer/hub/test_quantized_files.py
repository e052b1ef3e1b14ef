"""MXFP4 and FP8 files, which these tests build, and DeepSeek's layer that is left out."""

import itertools

import ml_dtypes
import numpy as np
import pytest
import safetensors.numpy
from family_support import CONFIGS, random_family_decoder, save_with_transformers, write_config
from hub_support import edit_json
from meshloop.configs import hf
from meshloop.trainer.core import trees
from meshloop.trainer.hub import export
from peer_support import assert_close, open_pretrained, our_logits, reference, their_logits

import meshloop
from meshloop import UserError

TOKENS = np.random.default_rng(0).integers(0, 256, (4, 40))
FP4 = np.float32([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
MESH = {"fsdp": 2, "tensor": 2}


def rewrite(folder, change, **settings):
    path = folder / "model.safetensors"
    tensors = change(safetensors.numpy.load_file(path))
    safetensors.numpy.save_file(tensors, path, metadata={"format": "pt"})
    edit_json(folder / "config.json", **settings)
    return tensors


def to_mxfp4(folder):
    def change(tensors):
        chance = np.random.default_rng(0)
        for name in [name for name in tensors if name.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            groups = experts, outputs, inputs // 32
            tensors[f"{name}_blocks"] = chance.integers(256, size=(*groups, 16), dtype=np.uint8)
            tensors[f"{name}_scales"] = chance.integers(120, 124, groups, np.uint8)
        return tensors

    return rewrite(folder, change, quantization_config={"quant_method": "mxfp4"})


def to_fp8(folder, block):
    """With a layer after the last, as the published files have."""

    def change(tensors):
        chance = np.random.default_rng(0)
        for name in [name for name in tensors if "_proj" in name and name.endswith("weight")]:
            grid = -(-np.array(tensors[name].shape) // block)
            tensors[name] = (200 * tensors[name]).astype(ml_dtypes.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = np.float32(chance.uniform(0.002, 0.008, grid))
        last = {name: x for name, x in tensors.items() if ".layers.1." in name}
        tensors |= {name.replace(".layers.1.", ".layers.2."): x for name, x in last.items()}
        return tensors | {"model.layers.2.eh_proj.weight": np.ones((64, 128), np.float32)}

    settings = {"quant_method": "fp8", "fmt": "e4m3", "weight_block_size": block}
    return rewrite(folder, change, quantization_config=settings, num_nextn_predict_layers=1)


def saved(name):
    model, params = random_family_decoder(CONFIGS[name])
    folder = write_config(CONFIGS[name])
    source = hf.Pretrained(pretrained=folder)._source
    export.write_model(folder, model, trees.flatten(params), None, source, "float32")
    return folder


def loaded(folder):
    return trees.flatten(open_pretrained(pretrained=folder, mesh=MESH)[1])


def test_mxfp4_is_neither_transposed_nor_unscaled():
    stored = to_mxfp4(folder := saved("gpt_oss"))
    weights = loaded(folder)
    for ours, theirs, rows in [("gate", "gate_up", np.s_[::2]), ("down", "down", np.s_[:])]:
        blocks, scales = (
            stored[f"model.layers.1.mlp.experts.{theirs}_proj_{part}"][:, rows]
            for part in ("blocks", "scales")
        )
        found = np.asarray(weights[f"layer_1.mlp.{ours}_kernel"])
        for column in range(64):
            code = blocks[:, :, column // 32, column % 32 // 2] >> 4 * (column % 2) & 15
            factor = 2.0 ** (scales[:, :, column // 32] - 127.0)
            np.testing.assert_array_equal(found[:, :, column], FP4[code] * factor)


def test_fp8_blocks_are_multiplied_by_their_scales_a_short_last_one_too():
    stored = to_fp8(folder := saved("deepseek_v3"), [24, 40])
    weights = loaded(folder)
    for found, name in [
        (weights["layer_0.attention.key_value_down.kernel"], "0.self_attn.kv_a_proj_with_mqa"),
        (weights["layer_1.mlp.down_kernel"][7], "1.mlp.experts.7.down_proj"),
    ]:
        expected = np.float32(stored[f"model.layers.{name}.weight"])
        scales = stored[f"model.layers.{name}.weight_scale_inv"]
        for row, column in itertools.product(*map(range, scales.shape)):
            expected[24 * row : 24 * row + 24, 40 * column : 40 * column + 40] *= scales[
                row, column
            ]
        np.testing.assert_array_equal(found, expected)

    fp8 = {"quant_method": "fp8", "weight_block_size": [24, 40]}
    for change, complaint in [
        ({"num_nextn_predict_layers": 0}, r"unused tensors.*layers\.2"),
        ({"quantization_config": fp8 | {"weight_block_size": [8, 8]}}, "unlike quantization_"),
        ({"quantization_config": fp8 | {"weight_block_size": None}}, "weight_block_size to None"),
        ({"quantization_config": fp8 | {"activation_scheme": "static"}}, "activation_scheme"),
        ({"quantization_config": None}, "unused tensors.*scale_inv"),
    ]:
        edit_json(folder / "config.json", **change)
        with pytest.raises(UserError, match=complaint):
            loaded(folder)
        edit_json(folder / "config.json", quantization_config=fp8, num_nextn_predict_layers=1)
    del stored["model.layers.0.mlp.up_proj.weight_scale_inv"]
    safetensors.numpy.save_file(stored, folder / "model.safetensors")
    with pytest.raises(UserError, match=r"lacks its scales.*up_proj"):
        loaded(folder)


@pytest.mark.extended
@pytest.mark.parametrize("name", ["gpt_oss", "deepseek_v3"])
def test_files_load_as_transformers_dequantizes_them_and_export_as_floats(name):
    import transformers

    folder = save_with_transformers(CONFIGS[name])
    if name == "gpt_oss":
        to_mxfp4(folder)
        settings = transformers.Mxfp4Config(dequantize=True)
    else:  # Transformers takes only blocks that divide each matrix.
        to_fp8(folder, [8, 4])
        settings = transformers.FineGrainedFP8Config(dequantize=True, weight_block_size=(8, 4))
    expected = their_logits(reference(folder, quantization_config=settings), TOKENS)
    assert_close(our_logits(TOKENS, pretrained=folder), expected)
    meshloop.export(hf.Pretrained(pretrained=folder), "job", output_dir="again")
    again = reference("again")
    assert_close(their_logits(again, TOKENS), expected)
    assert not getattr(again.config, "num_nextn_predict_layers", 0)
