"""Drawn sequences of calls, on one optimized model and on the stock one."""

import copy
import io
import random
import tempfile

import peft
import pytest
import torch
from generation import Logits, assert_same_cache, pair, with_adapters
from hf_models import CACHE, make_batch, prompt
from torch.testing import assert_close

pytestmark = pytest.mark.filterwarnings("error:optimize:UserWarning")
NEAR = {"rtol": 1e-3, "atol": 1e-4, "check_device": False}


class Run:
    """Each call takes a number to vary it by, and gives what the two runs must agree on."""

    def __init__(self, model):
        self.model, self.home = model, model.device
        self.weights = copy.deepcopy(model.state_dict())
        self.conversation = None

    def placed(self, inputs):
        return {name: tensor.to(self.model.device) for name, tensor in inputs.items()}

    def reply(self, inputs, number, **options):
        output = self.model.generate(
            **self.placed(inputs),
            max_new_tokens=2 + number,
            return_dict_in_generate=True,
            output_logits=True,
            **options,
        )
        mask = inputs["attention_mask"]
        mask = torch.nn.functional.pad(mask, (0, 2 + number), value=1)
        self.conversation = {"input_ids": output.sequences, "attention_mask": mask}, output[CACHE]
        return output.logits

    def generate(self, number):
        return self.reply(prompt(padding=[[0], [0, 2]][number % 2], length=3 + number), number)

    def go_on(self, number):
        if self.conversation is None:
            return self.generate(number)
        inputs, cache = self.conversation
        return self.reply(inputs, number, **{CACHE: cache})

    def interrupt(self, number):
        def stop():
            raise KeyboardInterrupt

        inputs = self.placed(prompt(length=4 + number))
        with pytest.raises(KeyboardInterrupt):
            self.model.generate(**inputs, max_new_tokens=9, logits_processor=[Logits(stop)])

    def train(self, number):
        self.model.train().zero_grad()
        if number % 2:
            self.model.gradient_checkpointing_enable()
        loss = self.model(**self.placed(make_batch()), use_cache=False).loss
        loss.backward()
        torch.optim.SGD(self.model.parameters(), 0.1).step()
        self.model.gradient_checkpointing_disable()
        self.model.disable_input_require_grads()  # its hook cannot be pickled
        self.model.eval()
        return loss.detach()

    def change_adapter(self, number):
        self.model.set_adapter(["default", "second"][number % 2])

    def merge_for_a_while(self, number):
        self.model.merge_adapter()
        logits = self.generate(number)
        self.model.unmerge_adapter()
        return logits

    def go_without_adapters(self, number):
        with self.model.disable_adapter():
            return self.generate(number)

    def load_weights(self, number):
        scale, device = 1 - number / 8, self.model.device
        weights = {name: (each * scale).to(device) for name, each in self.weights.items()}
        self.model.load_state_dict(weights, assign=number % 2 == 1)

    def save(self, number):
        if number % 2:
            torch.save(self.model, file := io.BytesIO())
            self.model = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
            return None
        with tempfile.TemporaryDirectory() as folder:
            self.model.save_pretrained(folder)
            return peft.load_peft_weights(folder, "cpu")

    def move(self, number):
        self.model.to("cpu" if number == 0 else self.home)
        self.conversation = None


CALLS = [name for name in vars(Run) if name not in ("placed", "reply") and name[0] != "_"]


@pytest.mark.parametrize("seed", range(12))
def test_any_sequence_of_calls_agrees_with_the_stock_model(seed):
    chooser = random.Random(seed)
    runs = [Run(model) for model in pair(chooser.choice(["llama", "qwen2"]), change=with_adapters)]
    calls = chooser.sample([*CALLS, *chooser.choices(CALLS, k=5)], len(CALLS) + 5)
    for index, name in enumerate([*calls, "generate"]):
        number, results = chooser.randrange(4), []
        for run in runs:
            torch.manual_seed(index)
            results.append(getattr(run, name)(number))
        assert_close(*results, **NEAR, msg=lambda text, i=index: f"{calls[: i + 1]}: {text}")
        # Or the roundings of the two would drift apart.
        assert_close(*(run.model.state_dict() for run in runs), **NEAR)
        runs[1].model.load_state_dict(runs[0].model.state_dict())
    (inputs, cache), (_, expected) = (run.conversation for run in runs)
    assert_same_cache(cache, expected, inputs["attention_mask"][:, :-1])
