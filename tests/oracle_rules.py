"""The oracle's update rules, in plain float64, and their defaults. Nothing here imports fusedstep."""

import math

import torch

CAUTIOUS = {"caution": False, "cautious_decay": False}
MOMENTS = {"lr": 1e-3, "betas": (0.9, 0.999), "eps": 1e-8}
ADAM = MOMENTS | CAUTIOUS | {"amsgrad": False, "eps_hat": False}
AVERAGING = {"warmup_steps": 0, "r": 0, "weight_lr_power": 2}
DEFAULTS = {
    "Adam": ADAM | {"decoupled_weight_decay": False},
    "AdamW": ADAM | {"decoupled_weight_decay": True, "weight_decay": 0.01},
    "SGD": {"lr": 1e-3, "momentum": 0, "dampening": 0, "nesterov": False, "wd_after_momentum": False},
    "Adadelta": {"lr": 1.0, "rho": 0.9, "eps": 1e-6},
    "Adagrad": {"lr": 1e-2, "lr_decay": 0, "initial_accumulator_value": 0, "eps": 1e-10},
    "Adamax": {"lr": 2e-3, "betas": (0.9, 0.999), "eps": 1e-8},
    "RMSprop": {"lr": 1e-2, "alpha": 0.99, "eps": 1e-8, "momentum": 0, "centered": False},
    "Lion": {"lr": 1e-4, "betas": (0.9, 0.99)} | CAUTIOUS,
    "NovoGrad": {"lr": 1e-3, "betas": (0.95, 0.98), "eps": 1e-8, "grad_averaging": False},
    "BertAdam": {"lr": None, "warmup": -1, "t_total": -1, "b1": 0.9, "b2": 0.999, "e": 1e-6}
    | {"weight_decay": 0.01, "max_grad_norm": 1.0, "schedule": "warmup_linear"},
    "NAdam": MOMENTS | {"lr": 2e-3, "momentum_decay": 4e-3, "decoupled_weight_decay": False},
    "RAdam": MOMENTS | {"decoupled_weight_decay": False},
    "ASGD": {"lr": 1e-2, "lambd": 1e-4, "alpha": 0.75, "t0": 1e6},
    "Rprop": {"lr": 1e-2, "etas": (0.5, 1.2), "step_sizes": (1e-6, 50)},
    "Adafactor": {"lr": 1e-2, "beta2_decay": -0.8, "eps": (2**-23, 1e-3), "d": 1.0},
    "Lamb": MOMENTS
    | {"eps": 1e-6, "weight_decay": 0.01, "max_grad_norm": 1.0, "bias_correction": True, "grad_averaging": True}
    | dict.fromkeys(["trust_clip", "always_adapt", "caution", "decoupled_decay", "corrected_weight_decay"], False),
    "Lars": {"lr": 1.0, "momentum": 0, "dampening": 0, "trust_coeff": 1e-3, "eps": 1e-8}
    | dict.fromkeys(["nesterov", "trust_clip", "always_adapt"], False),
    "AdEMAMix": MOMENTS | {"betas": (0.9, 0.999, 0.9999), "alpha": 2.0, "beta3_warmup": None, "alpha_warmup": None},
    "AdamWScheduleFree": MOMENTS | AVERAGING | {"lr": 0.0025},
    "SGDScheduleFree": AVERAGING | {"lr": 1.0, "momentum": 0.9},
    "Prodigy": MOMENTS
    | {"lr": 1.0, "beta3": None, "d0": 1e-6, "d_coef": 1.0, "growth_rate": math.inf, "slice_p": 1, "decouple": True}
    | {"use_bias_correction": False, "safeguard_warmup": False},
    "SOAP": {"lr": 3e-3, "betas": (0.95, 0.95), "shampoo_beta": -1, "eps": 1e-8, "weight_decay": 0.01}
    | {"precondition_frequency": 10, "max_precond_dim": 10000, "data_format": "channels_first", "correct_bias": True}
    | dict.fromkeys(["merge_dims", "precondition_1d", "normalize_grads", "batched"], False),
    "Sketch": {"lr": 0.1, "beta": 0.8},
    "Muon": CAUTIOUS
    | {"lr": 1e-3, "weight_decay": 0.1, "momentum": 0.95, "nesterov": True, "eps": 1e-7, "ns_steps": 5}
    | {"ns_coefficients": (3.4445, -4.775, 2.0315), "adjust_lr_fn": None, "ns_dtype": None, "beta2": None}
    | {
        "use_muon": True,
        "betas": (0.9, 0.95),
        "batched": False,
        "split": None,
        "split_dim": 0,
        "split_repeats": 1,
        "normuon": False,
    },
}


# A rule takes the weight, the true gradient, the state, the count t, the rate and the group's options. It returns the
# new weight and rebinds entries of the state. In the Adam family t may be a column of row counts.


def adam(w, g, s, t, lr, o):
    b1, b2 = o["betas"]
    if not o["decoupled_weight_decay"]:
        g, o = g + o["weight_decay"] * w, o | {"weight_decay": 0}
    s["exp_avg"] = b1 * s.get("exp_avg", 0) + (1 - b1) * g
    s["exp_avg_sq"] = v = b2 * s.get("exp_avg_sq", 0) + (1 - b2) * g * g
    if o["amsgrad"]:
        s["max_exp_avg_sq"] = torch.maximum(s.get("max_exp_avg_sq", v), v)
    return descend(w, g, adam_direction(s, t, o), lr, o)


def cautious(u, g):
    mask = (u * g > 0).double()
    return u * mask / mask.mean().clamp(min=1e-3)


def descend(w, g, u, lr, o):
    u = cautious(u, g) if o["caution"] else u
    return w - lr * (u + o["weight_decay"] * w * (u * w >= 0 if o["cautious_decay"] else 1))


def adam_direction(s, t, o):
    b1, b2 = o["betas"]
    m, v = s["exp_avg"], s["max_exp_avg_sq" if o["amsgrad"] else "exp_avg_sq"]
    if o["eps_hat"]:
        return (1 - b2**t) ** 0.5 / (1 - b1**t) * m / (v.sqrt() + o["eps"])
    return m / (1 - b1**t) / ((v / (1 - b2**t)).sqrt() + o["eps"])


def sgd(w, g, s, t, lr, o):
    decay = o["weight_decay"] * w
    d = g if o["wd_after_momentum"] else g + decay
    if o["momentum"]:
        first = "momentum_buffer" not in s
        s["momentum_buffer"] = b = d if first else o["momentum"] * s["momentum_buffer"] + (1 - o["dampening"]) * d
        d = d + o["momentum"] * b if o["nesterov"] else b
    return w - lr * (d + decay if o["wd_after_momentum"] else d)


def adadelta(w, g, s, t, lr, o):
    g = g + o["weight_decay"] * w
    rho, before = o["rho"], s.get("acc_delta", torch.zeros_like(w))
    s["square_avg"] = rho * s.get("square_avg", 0) + (1 - rho) * g * g
    delta = (before + o["eps"]).sqrt() / (s["square_avg"] + o["eps"]).sqrt() * g
    s["acc_delta"] = rho * before + (1 - rho) * delta * delta
    return w - lr * delta


def adagrad(w, g, s, t, lr, o):
    g = g + o["weight_decay"] * w
    s["sum"] = s.get("sum", o["initial_accumulator_value"]) + g * g
    return w - lr / (1 + (t - 1) * o["lr_decay"]) * g / (s["sum"].sqrt() + o["eps"])


def adamax(w, g, s, t, lr, o):
    b1, b2 = o["betas"]
    g = g + o["weight_decay"] * w
    s["exp_avg"] = b1 * s.get("exp_avg", 0) + (1 - b1) * g
    s["exp_inf"] = torch.maximum(b2 * s.get("exp_inf", torch.zeros_like(w)), g.abs() + o["eps"])
    return w - lr / (1 - b1**t) * s["exp_avg"] / s["exp_inf"]


def rmsprop(w, g, s, t, lr, o):
    g = g + o["weight_decay"] * w
    s["square_avg"] = v = o["alpha"] * s.get("square_avg", 0) + (1 - o["alpha"]) * g * g
    if o["centered"]:
        s["grad_avg"] = o["alpha"] * s.get("grad_avg", 0) + (1 - o["alpha"]) * g
        v = v - s["grad_avg"] ** 2
    d = g / (v.sqrt() + o["eps"])
    if o["momentum"]:
        s["momentum_buffer"] = d = o["momentum"] * s.get("momentum_buffer", 0) + d
    return w - lr * d


def lion(w, g, s, t, lr, o):
    b1, b2 = o["betas"]
    m = s.get("exp_avg", 0)
    s["exp_avg"] = b2 * m + (1 - b2) * g
    return descend(w, g, torch.sign(b1 * m + (1 - b1) * g), lr, o)


def novograd(w, g, s, t, lr, o):
    b1, b2 = o["betas"]
    square, v = (g * g).sum(), s.get("exp_avg_sq", 0)
    s["exp_avg_sq"] = v = b2 * v + (1 - b2) * square if v > 0 else square
    d = g / (v.sqrt() + o["eps"]) + o["weight_decay"] * w
    s["exp_avg"] = b1 * s.get("exp_avg", 0) + (1 - b1 if o["grad_averaging"] else 1) * d
    return w - lr * s["exp_avg"]


def bert_adam(w, g, s, t, lr, o):
    b1, b2 = o["b1"], o["b2"]
    s["next_m"] = b1 * s.get("next_m", 0) + (1 - b1) * g
    s["next_v"] = b2 * s.get("next_v", 0) + (1 - b2) * g * g
    correction = (1 - b2**t) ** 0.5 / (1 - b1**t) if o["is_embedding"] else 1
    return w - lr * correction * (s["next_m"] / (s["next_v"].sqrt() + o["e"]) + o["weight_decay"] * w)


def bert_factor(t, o):
    if o["t_total"] == -1:
        return 1.0
    x = (t - 1) / o["t_total"]
    if x < o["warmup"]:
        return x / o["warmup"]
    x = min(x, 1.0)
    shapes = {"warmup_linear": 1 - x, "warmup_constant": 1.0, "warmup_cosine": (1 + math.cos(math.pi * x)) / 2}
    return shapes[o["schedule"]]


def both_moments(w, g, s, lr, o, decoupled):
    b1, b2 = o["betas"]
    w, g = (w * (1 - lr * o["weight_decay"]), g) if decoupled else (w, g + o["weight_decay"] * w)
    s["exp_avg"] = b1 * s.get("exp_avg", 0) + (1 - b1 if o.get("grad_averaging", True) else 1) * g
    s["exp_avg_sq"] = b2 * s.get("exp_avg_sq", 0) + (1 - b2) * g * g
    return w, g, s["exp_avg"], s["exp_avg_sq"]


def nadam(w, g, s, t, lr, o):
    b1, b2 = o["betas"]
    w, g, m, v = both_moments(w, g, s, lr, o, o["decoupled_weight_decay"])
    mu, after = (b1 * (1 - 0.96 ** (k * o["momentum_decay"]) / 2) for k in (t, t + 1))
    s["mu_product"] = product = s.get("mu_product", 1) * mu
    blend = after * m / (1 - product * after) + (1 - mu) * g / (1 - product)
    return w - lr * blend / ((v / (1 - b2**t)).sqrt() + o["eps"])


def radam(w, g, s, t, lr, o):
    b1, b2 = o["betas"]
    w, g, m, v = both_moments(w, g, s, lr, o, o["decoupled_weight_decay"])
    top = 2 / (1 - b2) - 1
    rho, u = top - 2 * t * b2**t / (1 - b2**t), m / (1 - b1**t)
    if rho > 5:
        u = (
            u
            * ((rho - 4) * (rho - 2) * top / ((top - 4) * (top - 2) * rho) * (1 - b2**t)) ** 0.5
            / (v.sqrt() + o["eps"])
        )
    return w - lr * u


def asgd(w, g, s, t, lr, o):
    eta, mu = s.get("eta", lr), s.get("mu", 1)
    w = w * (1 - o["lambd"] * eta) - eta * (g + o["weight_decay"] * w)
    s["ax"] = (1 - mu) * s.get("ax", 0) + mu * w
    s["eta"], s["mu"] = lr / (1 + o["lambd"] * lr * t) ** o["alpha"], 1 / max(1, t - o["t0"])
    return w


def rprop(w, g, s, t, lr, o):
    trend, size = g * s.get("prev", 0), s.get("step_size", torch.full_like(w, lr))
    size = torch.where(trend > 0, size * o["etas"][1], torch.where(trend < 0, size * o["etas"][0], size))
    s["step_size"], s["prev"] = size.clamp(*o["step_sizes"]), g * (trend >= 0)
    return w - s["prev"].sign() * s["step_size"]


def adafactor(w, g, s, t, lr, o):
    (eps1, eps2), new = o["eps"], t ** o["beta2_decay"]
    if g.dim() > 1:
        s["row_var"] = rows = (1 - new) * s.get("row_var", 0) + new * (g * g).mean(-1, keepdim=True)
        s["col_var"] = columns = (1 - new) * s.get("col_var", 0) + new * (g * g).mean(-2, keepdim=True).nan_to_num()
        v = rows * columns / rows.mean(-2, keepdim=True).clamp(min=eps1)
    else:
        s["variance"] = v = (1 - new) * s.get("variance", 0) + new * g * g
    u = g / v.clamp(min=eps1**2).sqrt()
    rate = max(eps2, (w * w).mean().sqrt()) * min(lr, t**-0.5)
    return w * (1 - lr * o["weight_decay"]) - rate * u / max(1, (u * u).mean().sqrt() / o["d"])


def lamb(w, g, s, t, lr, o):
    b1, b2 = o["betas"]
    g = g / max(1, o["global_norm"] / (o["max_grad_norm"] or math.inf))
    _, _, m, v = both_moments(w, g, s, lr, o | {"weight_decay": 0}, False)
    m, v = (m / (1 - b1**t), v / (1 - b2**t)) if o["bias_correction"] else (m, v)
    u = cautious(m / (v.sqrt() + o["eps"]), g) if o["caution"] else m / (v.sqrt() + o["eps"])
    if o["decoupled_decay"]:
        w = w * (1 - o["weight_decay"] * (lr**2 / o["lr"] if o["corrected_weight_decay"] else lr))
    else:
        u = u + o["weight_decay"] * w
    adapts = (o["weight_decay"] or o["always_adapt"]) and w.norm() > 0 and u.norm() > 0
    trust = w.norm() / u.norm() if adapts else 1
    return w - lr * (min(trust, 1) if o["trust_clip"] else trust) * u


def lars(w, g, s, t, lr, o):
    if o["weight_decay"] or o["always_adapt"]:
        trust = o["trust_coeff"] * w.norm() / (g.norm() + o["weight_decay"] * w.norm() + o["eps"])
        trust = trust if w.norm() > 0 and g.norm() > 0 else 1
        g = (min(trust / lr, 1) if o["trust_clip"] else trust) * (g + o["weight_decay"] * w)
    return sgd(w, g, s, t, lr, o | {"weight_decay": 0, "wd_after_momentum": False})


def ademamix(w, g, s, t, lr, o):
    b1, b2, b3 = o["betas"]
    if o["beta3_warmup"] and (f := t / o["beta3_warmup"]) < 1:
        b3 = math.exp(1 / ((1 - f) / math.log(b1 + 1e-8) + f / math.log(b3 + 1e-8)))
    m = b1 * s.get("exp_avg_fast", 0) + (1 - b1) * g
    s |= {"exp_avg_fast": m} if b1 else {}
    s["exp_avg_slow"] = b3 * s.get("exp_avg_slow", 0) + (1 - b3) * g
    s["exp_avg_sq"] = v = b2 * s.get("exp_avg_sq", 0) + (1 - b2) * g * g
    mix = m / (1 - b1**t) + o["alpha"] * min(1, t / (o["alpha_warmup"] or 1)) * s["exp_avg_slow"]
    return w - lr * (mix / ((v / (1 - b2**t)).sqrt() + o["eps"]) + o["weight_decay"] * w)


def schedule_free(w, g, s, t, lr, o):
    beta, z, lr = (
        o["betas"][0] if "betas" in o else o["momentum"],
        s.get("z", w),
        lr * min(1, t / (o["warmup_steps"] or 1)),
    )
    if "betas" in o:
        s["exp_avg_sq"] = v = o["betas"][1] * s.get("exp_avg_sq", 0) + (1 - o["betas"][1]) * g * g
        g = g / ((v / (1 - o["betas"][1] ** t)).sqrt() + o["eps"])
    s["lr_max"] = max(s.get("lr_max", 0), lr)
    s["weight_sum"] = s.get("weight_sum", 0) + (weight := t ** o["r"] * s["lr_max"] ** o["weight_lr_power"])
    x, c = (w - (1 - beta) * z) / beta, weight / s["weight_sum"] if s["weight_sum"] else 0
    s["z"] = z = z - lr * (g + o["weight_decay"] * w)
    return beta * ((1 - c) * x + c * z) + (1 - beta) * z


def prodigy_moments(w, g, s, lr, o, d, k):
    """Returns the gradient with its decay, the rate, and this tensor's part of the numerator."""
    (b1, b2), p0 = o["betas"], s.setdefault("p0", w)
    rate = d * lr * ((1 - b2**k) ** 0.5 / (1 - b1**k) if o["use_bias_correction"] else 1)
    g = g if o["decouple"] else g + o["weight_decay"] * w
    seen = g * (torch.arange(g.numel()) % o["slice_p"] == 0).view(g.shape)
    if not lr:  # the original leaves such a group's moments as they are
        s |= {key: s.get(key, 0 * w) for key in ("exp_avg", "exp_avg_sq", "s")[not b1 :]}
        return g, 0, 0
    s |= {"exp_avg": b1 * s.get("exp_avg", 0) + (1 - b1) * d * g} if b1 else {}
    s["exp_avg_sq"] = b2 * s.get("exp_avg_sq", 0) + (1 - b2) * (d * g) ** 2
    s["s"] = (o["beta3"] or b2**0.5) * s.get("s", 0) + d / o["d0"] * (d if o["safeguard_warmup"] else rate) * seen
    return g, rate, d / o["d0"] * rate * (seen * (p0 - w)).sum().item()


def prodigy_estimate(parts, known):
    o = parts[0][-1]
    d, k = known.get("new_d", o["d0"]), known.get("k", 0) + 1
    numerator, denominator = (o["beta3"] or o["betas"][1] ** 0.5) * known.get("numerator", 0), 0
    for w, g, state, lr, options in parts:
        numerator += prodigy_moments(w, g, state := dict(state), lr, options, d, k)[2]
        denominator += state["s"].abs().sum().item() if lr else 0
    if not denominator:
        return known | {"d": d, "new_d": d, "k": k - 1, "stands": True}
    estimate = o["d_coef"] * numerator / denominator
    top = max(known.get("d_max", o["d0"]), estimate)
    new_d = min(top, (max(d, estimate) if d == o["d0"] else d) * o["growth_rate"])
    return {"d": d, "new_d": new_d, "d_max": top, "numerator": numerator, "k": k}


def prodigy(w, g, s, t, lr, o):
    g, rate, _ = prodigy_moments(w, g, s, lr, o, o["d"], max(o["k"], 1))
    rate *= not o.get("stands")
    u = s.get("exp_avg", o["new_d"] * g) / (s["exp_avg_sq"].sqrt() + o["new_d"] * o["eps"])
    return w - rate * (u + (o["weight_decay"] * w if o["decouple"] else 0))


def orthogonalised(h, table, eps):
    """By way of the singular values themselves, so that it shares no matrix product with the iteration."""
    left, values, right = torch.linalg.svd(h, full_matrices=False)
    values = values / values.norm(dim=-1, keepdim=True).clamp(min=eps)
    for a, b, c in table:
        values = a * values + b * values**3 + c * values**5
    return left * values[..., None, :] @ right


def muon(w, g, s, t, lr, o):
    if not o["use_muon"]:
        return adam(w, g, s, t, lr, o | {"decoupled_weight_decay": True, "amsgrad": False, "eps_hat": False})

    def scale(x):
        rows, columns = x.shape[-2:]
        return (
            0.2 * max(rows, columns) ** 0.5 if o["adjust_lr_fn"] == "match_rms_adamw" else max(1, rows / columns) ** 0.5
        )

    mu, given = o["momentum"], o["ns_coefficients"]
    s["momentum_buffer"] = m = mu * s.get("momentum_buffer", 0) + (1 - mu) * g
    h = (1 - mu) * g + mu * m if o["nesterov"] else m
    h, dim = h if o["batched"] else h.flatten(1), o["split_dim"] - 2
    shares = [1] * (o["split"] or 1) if not isinstance(o["split"], tuple) else o["split"]
    length = h.shape[dim] // o["split_repeats"]
    pattern = [k for k, share in enumerate(shares) for _ in range(share * length // sum(shares))]
    owners = torch.tensor(pattern * o["split_repeats"])
    table = given if isinstance(given[0], tuple) else [given] * o["ns_steps"]
    u = torch.zeros_like(h)
    for k in range(len(shares)):
        places = (owners == k).nonzero()[:, 0]
        part = h.index_select(dim, places)
        u.index_copy_(dim, places, scale(part) / scale(h) * orthogonalised(part, table, o["eps"]))
    if o["beta2"] is not None or o["normuon"]:
        beta2 = 0.95 if o["beta2"] is None else o["beta2"]
        along = -2 if o["normuon"] == "longer_side" and h.shape[-1] > h.shape[-2] else -1
        n = beta2 * s.get("second_momentum_buffer", 0) + (1 - beta2) * (u * u).mean(along, keepdim=True)
        s["second_momentum_buffer"], even = n, u / (n.sqrt() + 1e-10)
        u = even * u.norm(dim=(-2, -1), keepdim=True) / (even.norm(dim=(-2, -1), keepdim=True) + 1e-10)
    if o["eps"] < 1e-20:
        u = u * (g.reshape(h.shape) != 0).any(-1, keepdim=True).any(-2, keepdim=True)
    return descend(w, g, scale(h) * u.reshape(w.shape), lr, o)


def soap(w, g, s, t, lr, o):
    """Its state has private keys, as an eigenvector's sign is open."""
    if o["batched"]:
        parts = [{key: x[k] for key, x in s.items()} for k in range(len(w))]
        new = [soap(*given, t, lr, o | {"batched": False}) for given in zip(w, g, parts, strict=True)]
        s.update({key: torch.stack([part[key] for part in parts]) for key in parts[0]})
        return torch.stack(new)
    is_moved = o["merge_dims"] and o["data_format"] == "channels_last" and g.dim() == 4
    shape = (g.permute(0, 3, 1, 2) if is_moved else g).shape
    sizes = list(shape)
    while o["merge_dims"] and (
        pairs := [k for k in range(len(sizes) - 1) if sizes[k] * sizes[k + 1] <= o["max_precond_dim"]]
    ):
        sizes[pairs[0] : pairs[0] + 2] = [sizes[pairs[0]] * sizes[pairs[0] + 1]]
    dims = [k for k, size in enumerate(sizes) if size <= o["max_precond_dim"] and (g.dim() > 1 or o["precondition_1d"])]

    def apart(x):
        return (x.permute(0, 3, 1, 2) if is_moved else x).reshape(sizes)

    def together(x):
        return x.reshape(shape).permute(0, 2, 3, 1) if is_moved else x.reshape(shape)

    def turn(x, side):
        """Side 0 is into the bases, and 1 out of them."""
        x = apart(x)
        for k in dims:
            x = torch.tensordot(x, s[f"_Q{k}"], ([k], [side])).movedim(-1, k)
        return together(x)

    (b1, b2), t = o["betas"], t - 1
    beta = b2 if o["shampoo_beta"] < 0 else o["shampoo_beta"]
    for k in dims:
        others = [[d for d in range(len(sizes)) if d != k]] * 2
        s[f"_GG{k}"] = beta * s.get(f"_GG{k}", 0) + (1 - beta) * torch.tensordot(apart(g), apart(g), others)
    if t == 0:
        s.update({f"_Q{k}": torch.linalg.eigh(s[f"_GG{k}"])[1].flip(1) for k in dims}, _m=0 * g, _v=0 * g)
        return w
    r = turn(g, 0)
    s["_m"], s["_v"] = b1 * s["_m"] + (1 - b1) * r, b2 * s["_v"] + (1 - b2) * r * r
    u = turn(s["_m"] / (s["_v"].sqrt() + o["eps"]), 1)
    u = u / (u.square().mean().sqrt() + 1e-30) if o["normalize_grads"] else u
    if t % o["precondition_frequency"] == 0:
        m = turn(s["_m"], 1)
        for k in dims:
            factor, basis = s[f"_GG{k}"], s[f"_Q{k}"]
            order = (basis.T @ factor @ basis).diagonal().argsort(descending=True)
            s["_v"] = together(apart(s["_v"]).index_select(k, order))
            s[f"_Q{k}"] = torch.linalg.qr(factor @ basis[:, order])[0]
        s["_m"] = turn(m, 0)
    correction = (1 - b2**t) ** 0.5 / (1 - b1**t) if o["correct_bias"] else 1
    return (w - lr * correction * u) * (1 - lr * o["weight_decay"])


def sketch(w, g, s, t, lr, o):
    """That of shaped_rules.py."""
    if not w.numel():
        return w
    g = g if g.dim() > 1 else g.reshape(1, -1)
    rows = g.shape[-2]
    s["sketch"] = o["beta"] * s.get("sketch", 0) + (1 - o["beta"]) * g[..., [k % rows for k in range(3)], :] @ g.mT
    if t % 2:
        x = s["sketch"] / (1 + s["sketch"].abs().amax((-2, -1), True))
        s["inverse"] = (torch.eye(rows) + x.mT @ x).inverse()
    scale = g.abs().amax((-2, -1), True) / (1 + g.abs().amax(-1, True) * g.square().amax(-2, True))
    return w - lr * (s["inverse"] @ g * scale).reshape(w.shape)


RULES = {"Adam": adam, "AdamW": adam, "SGD": sgd, "Adadelta": adadelta, "Adagrad": adagrad, "Adamax": adamax}
RULES |= {"RMSprop": rmsprop, "Lion": lion, "NovoGrad": novograd, "BertAdam": bert_adam}
RULES |= {"NAdam": nadam, "RAdam": radam, "ASGD": asgd, "Rprop": rprop, "Adafactor": adafactor, "Muon": muon}
RULES |= {"Lamb": lamb, "Lars": lars, "AdEMAMix": ademamix, "Prodigy": prodigy, "SOAP": soap, "Sketch": sketch}
RULES |= {"AdamWScheduleFree": schedule_free, "SGDScheduleFree": schedule_free}
ADAM_FAMILY = ("Adam", "AdamW", "BertAdam")
