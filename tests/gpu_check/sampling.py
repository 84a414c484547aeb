"""The sampler's kernels: that they keep and draw what sorting does, and how much faster."""

from functools import partial
from math import inf

import torch

from gpu_check.setting import row
from support import sampling_cases as cases
from transom.services.engine.execution.sampling.random_sampling import sample_randomly
from transom.services.kernels.triton import sampling

LIMITS = {"top_p": (inf, 0.95, 0), "top_k and top_p": (64, 0.95, 0)}


def check_sampling(setting):
    # GPT-2's vocabulary is odd, so its rows are not aligned.
    for vocabulary in setting.pick([262_144, 50_257], [300]):
        for distribution in setting.pick(cases.DISTRIBUTIONS, ["few-values"]):
            limits = cases.LIMITS if vocabulary == 50_257 else cases.LIMITS[:: setting.pick(4, 13)]
            cases.check_sampling(sampling, distribution, vocabulary, limits, setting.device)
        cases.check_extreme_draws(sampling, vocabulary, setting.device)
    return [time_sampling(setting, rows, name) for rows in setting.pick((256, 1), (2,)) for name in LIMITS]


def time_sampling(setting, rows, name):
    vocabulary = setting.pick(262_144, 300)
    logits = cases.DISTRIBUTIONS["bfloat16"](torch.randn(rows, vocabulary, device=setting.device))
    # A temperature of 1 leaves the logits as they are for the next run.
    temperatures = torch.ones(rows, 1, dtype=torch.float64)
    settings = [temperatures, cases.random_uniforms(rows), torch.arange(rows), torch.tensor([LIMITS[name]] * rows)]
    arguments = [logits, *(each.to(setting.device) for each in settings)]
    ours = setting.kernel_seconds(partial(sample_randomly, sampling, *arguments))
    theirs = setting.kernel_seconds(partial(cases.sample_by_sorting, *arguments))
    measure = f"Sampling with {name}, {rows} x {vocabulary} logits, against sorting"
    return row(measure, ours * 1e3, theirs * 1e3, "ms", "< 1" if rows > 1 else "")
