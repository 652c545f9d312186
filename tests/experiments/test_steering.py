"""The steering example, on the model that it was written for."""

import ast
import re
import runpy

import pytest
import torch

from tests.support.by_hand import by_hand
from tests.support.cache import ROOT
from tests.support.fleet import SMOLLM
from tests.support.scripts import run_example_on
from tests.support.treated import adding

LAYER, SCALES = 20, (-2, 0, 2)


@pytest.mark.engine(SMOLLM)
def test_the_example_turns_the_mood_both_ways_as_transformers_does(llm, engine, tmp_path):
    printed = run_example_on("steering.py", llm, tmp_path)
    example, encode = runpy.run_path(ROOT / "examples" / "steering.py"), llm.get_tokenizer().encode

    def stream(text):
        return by_hand(engine.path, encode(text))["resid_post", LAYER][1:].mean(0)

    direction = torch.stack([stream(happy) - stream(sad) for happy, sad in example["PAIRS"]])
    direction = direction.mean(0)
    lines = re.findall(r"(?m)^  ([+-]\d): (.*)", printed)
    assert [int(scale) for scale, _ in lines] == [*SCALES] * len(example["PROMPTS"])
    texts = (ast.literal_eval(text) for _, text in lines)
    (happy_word,), (sad_word,) = encode(" wonderful"), encode(" terrible")
    for prompt in example["PROMPTS"]:
        moods = []
        for scale in SCALES:
            asked, said = encode(prompt), encode(next(texts))
            steer = adding("resid_post", LAYER, scale * direction, slice(1, None))
            logprobs = by_hand(engine.path, asked + said, [steer])["logprobs"][len(asked) - 1 : -1]
            assert said == logprobs.argmax(1).tolist() != []
            moods.append(float(logprobs[0, happy_word] - logprobs[0, sad_word]))
        assert moods[0] < min(0, moods[1])
        assert moods[2] > max(0, moods[1])
