"""Small dumps in msprobe's PyTorch format, made without its writer."""

import json

import torch


def _spelt(value, name, folder):
    match value:
        case torch.Tensor():
            own = value.detach().double()
            figures = [own.max(), own.min(), own.mean(), own.norm()] if own.numel() else []
            described = {"type": "torch.Tensor", "dtype": str(value.dtype), "shape": value.shape}
            described |= dict(
                zip(("Max", "Min", "Mean", "Norm"), map(float, figures), strict=False)
            )
            if own.numel():
                torch.save(value.detach().contiguous().clone(), folder / f"{name}.pt")
            return described | ({"data_name": f"{name}.pt"} if own.numel() else {})
        case list() | tuple():
            return [_spelt(x, f"{name}.{at}", folder) for at, x in enumerate(value)]
        case dict():
            return {key: _spelt(x, f"{name}.{key}", folder) for key, x in value.items()}
        case torch.dtype():
            return {"type": "torch.dtype", "value": str(value)} if name.endswith("dtype") else {}
    return None if value is None else {"type": type(value).__name__, "value": value}


def records(root, *calls, step="step0/proc1"):
    """Each call is its name, its arguments, its keyword arguments and its result."""
    (folder := root / step / "dump_tensor_data").mkdir(parents=True)
    data = {}
    for number, (type, args, kwargs, result) in enumerate(calls):
        name = f"{type}.{number}.forward"
        results = result if isinstance(result, tuple | list) else [result]
        data[name] = {
            "input_args": _spelt(args, f"{name}.input", folder),
            "input_kwargs": _spelt(kwargs, f"{name}.kwargs", folder),
            "output": _spelt(results, f"{name}.output", folder),
        }
    index = {"task": "tensor", "level": "L1", "framework": "pytorch", "data": data}
    (folder.parent / "dump.json").write_text(json.dumps(index))
    return root


def spoiled(result, place=0):
    """With the largest element of one output changed."""
    results = [x.clone() for x in (result if isinstance(result, tuple | list) else [result])]
    flat = (own := results[place].contiguous()).view(-1)
    at = flat.double().abs().argmax()
    if own.is_floating_point():
        flat[at] *= 1.001 if own.dtype == torch.float32 else 1.3
    else:
        flat[at] = flat[at] == 0 if own.dtype == torch.bool else flat[at] - 2 * flat[at].sign()
    return [*results[:place], own, *results[place + 1 :]]
