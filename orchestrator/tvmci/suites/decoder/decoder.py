"""A small transformer decoder: a prompt in one call, then a token at a time through a key-value cache."""

import numpy as np
from tvm import relax, tirx
from tvm.relax import op
from tvm.script import relax as R
from tvm_ffi import Shape

LAYERS, HEADS, WIDTH, VOCABULARY, LONGEST = 2, 4, 128, 256, 64
PROMPT, NEXT = np.arange(3, 99, 3, dtype="int32"), np.array([7, 200, 41], "int32")
SHAPES = {"tokens": (VOCABULARY, WIDTH), "places": (LONGEST, WIDTH), "head": (WIDTH, VOCABULARY)}
for layer in range(LAYERS):
    SHAPES |= {f"{name}{layer}": (WIDTH, WIDTH) for name in ("query", "key", "value", "mix")}
    SHAPES |= {f"up{layer}": (WIDTH, 4 * WIDTH), f"down{layer}": (4 * WIDTH, WIDTH)}


def weights():
    rng = np.random.default_rng()
    return {name: rng.standard_normal(shape, "float32") / shape[0] ** 0.5 for name, shape in SHAPES.items()}


def calls(vm, weights):
    """Only what is yielded is checked and timed."""
    cache, weights = vm["new_cache"](), list(weights.values())
    yield "prefill", PROMPT, np.arange(len(PROMPT), dtype="int32"), Shape([len(PROMPT)]), cache, weights
    for at, token in enumerate(NEXT, start=len(PROMPT)):
        yield "decode", np.array([token]), np.array([at], "int32"), Shape([at + 1]), cache, weights


def expected(weights):
    """Without a cache: the whole text at once."""
    text = np.concatenate([PROMPT, NEXT])
    x, future = (
        weights["tokens"][text] + weights["places"][: len(text)],
        np.triu(np.ones((len(text),) * 2, bool), 1),
    )

    def norm(x):
        return x / np.sqrt((x * x).mean(-1, keepdims=True) + 1e-5)

    for layer in range(LAYERS):
        query, key, value = (
            (norm(x) @ weights[f"{name}{layer}"]).reshape(len(text), HEADS, -1).swapaxes(0, 1)
            for name in ("query", "key", "value")
        )
        scores = np.exp(np.where(future, -np.inf, query @ key.swapaxes(1, 2) / (WIDTH // HEADS) ** 0.5))
        heard = (scores / scores.sum(-1, keepdims=True) @ value).swapaxes(0, 1).reshape(x.shape)
        x = x + heard @ weights[f"mix{layer}"]
        x = x + np.maximum(norm(x) @ weights[f"up{layer}"], 0) @ weights[f"down{layer}"]
    logits = norm(x) @ weights["head"]
    yield "prefill", logits[: len(PROMPT)]
    for row in logits[len(PROMPT) :]:
        yield "decode", row[None]


def module():
    builder = relax.BlockBuilder()
    with builder.function("new_cache", [], pure=False):
        empty = builder.emit(op.zeros((LONGEST, WIDTH), "float32"))
        create = (
            "vm.builtin.attention_kv_cache_create",
            empty,
            relax.ShapeExpr((LONGEST, WIDTH)),
            R.prim_value(0),
        )
        builder.emit_func_output(
            relax.Tuple(
                [builder.emit(R.call_packed(*create, **returns(R.Object))) for _ in range(2 * LAYERS)]
            )
        )
    for name, count in ("prefill", len(PROMPT)), ("decode", 1):
        step(builder, name, count)
    return builder.get()


def step(builder, name, count):
    """A function that takes `count` more tokens, at these places, and makes the text `length` long."""
    total, emit = tirx.Var("total", "int64"), builder.emit
    tokens, places = (relax.Var(part, R.Tensor((count,), "int32")) for part in ("tokens", "places"))
    length, cache = (
        relax.Var("length", R.Shape([total])),
        relax.Var("cache", R.Tuple([R.Object] * 2 * LAYERS)),
    )
    packed = relax.Var("weights", R.Tuple([R.Tensor(shape, "float32") for shape in SHAPES.values()]))

    def norm(x):
        return op.divide(x, op.sqrt(op.mean(x * x, -1, keepdims=True) + relax.const(1e-5)))

    def by_head(x, rows):
        return op.permute_dims(op.reshape(x, (rows, HEADS, WIDTH // HEADS)), (1, 0, 2))

    def remembered(slot, x):
        grown = emit(
            op.call_pure_packed("vm.builtin.attention_kv_cache_append", cache[slot], x, **returns(R.Object))
        )
        view = "vm.builtin.attention_kv_cache_view", grown, relax.ShapeExpr((total, WIDTH))
        return by_head(
            emit(op.call_pure_packed(*view, **returns(R.Tensor((total, WIDTH), "float32")))), total
        )

    with builder.function(name, [tokens, places, length, cache, packed]):
        weights = {key: emit(packed[at]) for at, key in enumerate(SHAPES)}
        x = emit(op.take(weights["tokens"], tokens, 0) + op.take(weights["places"], places, 0))
        future = emit(op.greater(op.arange(0, total, 1, "int32"), op.expand_dims(places, 1)))
        for layer in range(LAYERS):
            normed = emit(norm(x))
            query, key, value = (
                op.matmul(normed, weights[f"{part}{layer}"]) for part in ("query", "key", "value")
            )
            key, value = remembered(2 * layer, key), remembered(2 * layer + 1, value)
            scores = op.matmul(by_head(query, count), op.permute_dims(key, (0, 2, 1)))
            scores = op.where(future, relax.const(-1e30), scores / relax.const((WIDTH // HEADS) ** 0.5))
            heard = op.permute_dims(op.matmul(op.nn.softmax(scores), value), (1, 0, 2))
            x = emit(x + op.matmul(op.reshape(heard, (count, WIDTH)), weights[f"mix{layer}"]))
            x = emit(
                x + op.matmul(op.nn.relu(op.matmul(norm(x), weights[f"up{layer}"])), weights[f"down{layer}"])
            )
        builder.emit_func_output(op.matmul(norm(x), weights["head"]))


def returns(type_):
    """TVM 0.26 renamed this argument."""
    return {"sinfo_args" if hasattr(relax, "StructInfo") else "ty_args": type_}
