"""llm.c's reproduction of GPT-2 small: one pass over FineWeb's 10B-token sample, which ends at a loss of 3.27 there.

    hf download HuggingFaceFW/fineweb --repo-type=dataset --include='sample/10BT/*' --local-dir=fineweb
    jaxgpt prepare fineweb/sample/10BT --out=data/fineweb --val_fraction=0.01
    launch/gpus.sh --config=gpt2_fineweb

llm.c holds out the first 100M tokens. This holds out as many, chosen by their text.
"""

from dataclasses import replace

from jaxgpt.config import Config, Data, Train, presets


def get_config() -> Config:
    train = Train(steps=19_560, batch=512, eval_every=250, eval_tokens=20 * 524_288)
    return replace(presets.gpt2("small"), data=Data(source="data/fineweb"), train=train)
