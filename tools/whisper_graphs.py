"""Writes Whisper's encoder and decoder as ONNX graphs, with the inputs and outputs that the Hub's exports have.

They are built node by node. A trace gives one decoder for the first step and another for the rest, each of which packs
its own copy of the weights, and an encoder that holds every attention matrix in memory.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

CONTRIB = "com.microsoft"
# Protobuf stops at 2 GiB, and the nodes need some room.
MOST_INLINE_BYTES = 2_000_000_000

Shape = Sequence[int | str]


def tensor(name: str, shape: Shape | None = None, kind: int = TensorProto.FLOAT) -> Any:
    return helper.make_tensor_value_info(name, kind, shape)


class Builder:
    """Layers are given as PyTorch modules, and values by their names."""

    def __init__(self, name: str, heads: int) -> None:
        imports = [helper.make_opsetid("", 17), helper.make_opsetid(CONTRIB, 1)]
        self.model = helper.make_model(helper.make_graph([], name, [], []), opset_imports=imports, ir_version=8)
        self.graph, self.heads = self.model.graph, heads
        # The graph that gets the next node. Weights always go to the outermost.
        self.scope = self.graph
        self.names = self.weight_bytes = 0

    def name(self, stem: str) -> str:
        self.names += 1
        return f"{stem}_{self.names}"

    def constant(self, array: Any) -> str:
        name = self.name("constant")
        self.graph.initializer.add().CopyFrom(numpy_helper.from_array(array, name))
        self.weight_bytes += array.nbytes
        return name

    def weight(self, parameter: Any) -> str:
        return self.constant(parameter.detach().contiguous().numpy())

    def integers(self, value: int | list[int]) -> str:
        return self.constant(np.array(value, np.int64))

    def node(self, operator: str, inputs: Sequence[str], outputs: Sequence[str], **attributes: Any) -> None:
        self.scope.node.append(helper.make_node(operator, inputs, outputs, self.name(operator), **attributes))

    def apply(self, operator: str, *inputs: str, out: str = "", **attributes: Any) -> str:
        out = out or self.name(operator.lower())
        self.node(operator, inputs, [out], **attributes)
        return out

    def project(self, x: str, layer: Any, out: str = "") -> str:
        """Without the bias."""
        return self.apply("MatMul", x, self.weight(layer.weight.T), out=out)

    def linear(self, x: str, layer: Any) -> str:
        product = self.project(x, layer)
        return product if layer.bias is None else self.apply("Add", product, self.weight(layer.bias))

    def norm(self, x: str, layer: Any, out: str = "") -> str:
        scale, bias = self.weight(layer.weight), self.weight(layer.bias)
        return self.apply("LayerNormalization", x, scale, bias, epsilon=layer.eps, out=out)

    def feed_forward(self, x: str, layer: Any) -> str:
        wide = self.project(self.norm(x, layer.final_layer_norm), layer.fc1)
        active = self.apply("BiasGelu", wide, self.weight(layer.fc1.bias), domain=CONTRIB)
        return self.apply("Add", x, self.linear(active, layer.fc2))

    def save(self, file: Path) -> None:
        apart, data = self.weight_bytes > MOST_INLINE_BYTES, file.with_suffix(".onnx_data")
        onnx.save(self.model, file, save_as_external_data=apart, location=data.name)
        if apart:
            # `onnx` lets only the owner read it.
            data.chmod(file.stat().st_mode)


class Encoder(Builder):
    def __init__(self, model: Any) -> None:
        config, encoder = model.config, model.model.encoder
        super().__init__("encoder", config.encoder_attention_heads)
        frames = config.max_source_positions
        self.graph.input.append(tensor("input_features", ["batch_size", config.num_mel_bins, 2 * frames]))
        x = self.convolve(self.convolve("input_features", encoder.conv1), encoder.conv2)
        x = self.apply("Add", self.apply("Transpose", x, perm=[0, 2, 1]), self.weight(encoder.embed_positions.weight))
        for layer in encoder.layers:
            attended = self.self_attention(self.norm(x, layer.self_attn_layer_norm), layer.self_attn)
            x = self.feed_forward(self.apply("Add", x, attended), layer)
        self.norm(x, encoder.layer_norm, out="last_hidden_state")
        self.graph.output.append(tensor("last_hidden_state", ["batch_size", frames, config.d_model]))

    def convolve(self, x: str, layer: Any) -> str:
        kernel, bias = self.weight(layer.weight), self.weight(layer.bias)
        x = self.apply("Conv", x, kernel, bias, strides=layer.stride, pads=layer.padding * 2)
        return self.apply("Gelu", x, domain=CONTRIB)

    def self_attention(self, x: str, layer: Any) -> str:
        """On a CPU this operator works in blocks that fit the cache."""
        parts = [self.linear(x, part) for part in (layer.q_proj, layer.k_proj, layer.v_proj)]
        attended = self.apply("MultiHeadAttention", *parts, num_heads=self.heads, domain=CONTRIB)
        return self.linear(attended, layer.out_proj)


class Decoder(Builder):
    def __init__(self, model: Any) -> None:
        config, decoder = model.config, model.model.decoder
        super().__init__("decoder", config.decoder_attention_heads)
        self.head_size = config.d_model // self.heads
        self.declare(config)
        positions, mask = self.positions()
        x = self.apply("Gather", self.weight(decoder.embed_positions.weight), positions)
        x = self.apply("Add", self.embed(decoder.embed_tokens.weight), x)
        for index, layer in enumerate(decoder.layers):
            normal = self.norm(x, layer.self_attn_layer_norm)
            x = self.apply("Add", x, self.self_attention(normal, layer.self_attn, f"{index}.decoder", mask))
            normal = self.norm(x, layer.encoder_attn_layer_norm)
            x = self.apply("Add", x, self.cross_attention(normal, layer.encoder_attn, f"{index}.encoder"))
            x = self.feed_forward(x, layer)
        self.project(self.norm(x, decoder.layer_norm), model.proj_out, out="logits")

    def declare(self, config: Any) -> None:
        inputs, outputs, tokens = self.graph.input, self.graph.output, "decoder_sequence_length"
        inputs.append(tensor("input_ids", ["batch_size", tokens], TensorProto.INT64))
        inputs.append(tensor("encoder_hidden_states", ["batch_size", "encoder_sequence_length", config.d_model]))
        outputs.append(tensor("logits", ["batch_size", tokens, config.vocab_size]))
        for index in range(config.decoder_layers):
            for side in "decoder", "encoder":
                for part in "key", "value":
                    for values, time in (inputs, "past_key_values"), (outputs, "present"):
                        shape: Shape = ["batch_size", self.heads, f"{time}_{side}_length", self.head_size]
                        values.append(tensor(f"{time}.{index}.{side}.{part}", shape))
        inputs.append(tensor("use_cache_branch", [1], TensorProto.BOOL))

    def length(self, x: str, axis: int) -> str:
        return self.apply("Gather", self.apply("Shape", x), self.integers(axis))

    def positions(self) -> tuple[str, str]:
        """Those of the new tokens, and the mask that hides from each the ones after it."""
        past, one = self.length("past_key_values.0.decoder.key", 2), self.integers(1)
        total = self.apply("Add", past, self.length("input_ids", 1))
        new, every = self.apply("Range", past, total, one), self.apply("Range", self.integers(0), total, one)
        later = self.apply("Greater", every, self.apply("Unsqueeze", new, self.integers([1])))
        hidden, shown = (self.constant(np.array(value, np.float32)) for value in (-np.inf, 0))
        return new, self.apply("Where", later, hidden, shown)

    def embed(self, table: Any) -> str:
        """The output projection packs its own copy of this table. OpenAI's values fit in half the bytes, exactly."""
        if not table.half().float().equal(table):
            return self.apply("Gather", self.weight(table), "input_ids")
        return self.apply("Cast", self.apply("Gather", self.weight(table.half()), "input_ids"), to=TensorProto.FLOAT)

    def split_heads(self, x: str) -> str:
        heads = self.apply("Reshape", x, self.integers([0, 0, self.heads, -1]))
        return self.apply("Transpose", heads, perm=[0, 2, 1, 3])

    def join_heads(self, x: str) -> str:
        return self.apply("Reshape", self.apply("Transpose", x, perm=[0, 2, 1, 3]), self.integers([0, 0, -1]))

    def query(self, x: str, layer: Any) -> str:
        """Scaled here, because the CPU's fast product of a vector and a matrix takes no factor."""
        scale = self.head_size**-0.5
        product = self.apply("MatMul", x, self.weight(layer.q_proj.weight.T * scale))
        return self.split_heads(self.apply("Add", product, self.weight(layer.q_proj.bias * scale)))

    def attend(self, query: str, key: str, value: str, mask: str = "") -> str:
        """On split heads. The keys are read where they lie, without a transposed copy."""
        scores = self.apply("FusedMatMul", query, key, transB=1, domain=CONTRIB)
        scores = self.apply("Add", scores, mask) if mask else scores
        return self.apply("MatMul", self.apply("Softmax", scores), value)

    def self_attention(self, x: str, layer: Any, cache: str, mask: str) -> str:
        query = self.query(x, layer)
        for part, projection in ("key", layer.k_proj), ("value", layer.v_proj):
            new = self.split_heads(self.linear(x, projection))
            self.apply("Concat", f"past_key_values.{cache}.{part}", new, axis=2, out=f"present.{cache}.{part}")
        attended = self.attend(query, f"present.{cache}.key", f"present.{cache}.value", mask)
        return self.linear(self.join_heads(attended), layer.out_proj)

    def cross_attention(self, x: str, layer: Any, cache: str) -> str:
        """Each branch attends by itself, because an `If` copies a cache that it only passes on."""
        query, outer = self.query(x, layer), self.scope

        self.scope = first = helper.make_graph([], self.name("first_step"), [], [])
        key, value = (self.split_heads(self.linear("encoder_hidden_states", p)) for p in (layer.k_proj, layer.v_proj))
        first.output.extend(map(tensor, [self.attend(query, key, value), key, value]))

        self.scope = later = helper.make_graph([], self.name("later_step"), [], [])
        past = f"past_key_values.{cache}.key", f"past_key_values.{cache}.value"
        none = self.integers([0])
        empty = [self.apply("Slice", part, none, none, self.integers([2])) for part in past]
        later.output.extend(map(tensor, [self.attend(query, *past), *empty]))

        self.scope, attended = outer, self.name("attended")
        outputs = [attended, f"present.{cache}.key", f"present.{cache}.value"]
        self.node("If", ["use_cache_branch"], outputs, then_branch=later, else_branch=first)
        return self.linear(self.join_heads(attended), layer.out_proj)
