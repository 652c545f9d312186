"""What is known of an engine must be able to travel from a server to a notebook."""

import pytest
from msgspec import msgpack

from lensvllm.engine.client.discover import discover
from lensvllm.engine.client.offline_llm.client import Client
from tests.support.fleet import SMOLLM


@pytest.mark.engine(SMOLLM)
def test_the_facts_of_a_hub_model_are_plain_data(llm):
    facts = discover(Client(llm))
    model, settings = msgpack.decode(msgpack.encode([facts.model, facts.settings]))
    assert (model, settings["model"]["revision"]) == (SMOLLM.model, Client(llm).revision)
