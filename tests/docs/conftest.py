import pytest

from tests.tiny import save_lora


@pytest.fixture(scope="session")
def adapters(smol_model, tmp_path_factory):
    """A folder with two random adapters of the real model, `sql` and `poems`."""
    from transformers import AutoModelForCausalLM

    folder, model = tmp_path_factory.mktemp("adapters"), AutoModelForCausalLM.from_pretrained(smol_model)
    for seed, name in enumerate(["sql", "poems"]):
        save_lora(model, folder / name, seed=seed, deviation=0.05)
    return folder
