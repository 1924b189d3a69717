"""What wandb is told about a run besides its history, with no secret in it."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from sd3_extras import code, folder
from sd3_extras.settings import HIDDEN, essential, shareable

SETUP = "sd3_rl_setup"  # the key in wandb's config from which the report learns what was trained
GROUP_LENGTH = 128  # wandb's limits, in characters
TAG_LENGTH = 64


def masked(settings: dict[str, Any]) -> dict[str, Any]:
    """Hidden values get 16 bits of a slow hash: enough to tell two experiments apart, too few to confirm a guess."""
    shown = shareable(settings)
    for key, value in settings.items():
        if shown[key] != value:
            text = json.dumps(value, sort_keys=True)
            mark = hashlib.pbkdf2_hmac("sha256", text.encode(), key.encode(), 100_000, dklen=2).hex()
            shown[key] = json.loads(json.dumps(shown[key]).replace(HIDDEN, f"{HIDDEN}{mark}"))
    return shown


@dataclass
class Description:
    run_dir: Path
    config: dict[str, Any]  # as in config.json

    @property
    def has_secrets(self) -> bool:
        return shareable(self.config) != self.config

    def scripts(self) -> list[Path]:
        """An edited script may hold the secret itself, as a default."""
        copies = folder.script_copies(self.run_dir, self.config["algorithm"])
        return [path for path in copies if not self.has_secrets or code.is_released(path.read_bytes())]

    def for_init(self) -> dict[str, Any]:
        """Arguments of `wandb.init`. The seeds of one experiment share a group."""
        settings = masked(essential(self.config))
        scripts = sorted(folder.trained_by(self.run_dir, self.config["algorithm"]))
        setup = json.dumps({"settings": settings, "code": scripts})  # as text: wandb makes 0 of 0.0, and so may a sweep

        experiment = json.dumps([settings | {"seed": None}, scripts], sort_keys=True)
        mark = hashlib.sha256(experiment.encode()).hexdigest()[:6]
        names = [settings["env_id"], settings["exp_name"]]
        if settings.get("beta") is not None:
            names.append(f"beta={settings['beta']}")
        return {
            "name": self.run_dir.resolve().name,
            "group": f"{' '.join(names)[: GROUP_LENGTH - len(mark) - 1]} {mark}",
            "tags": [settings["algorithm"][:TAG_LENGTH], settings["env_id"][:TAG_LENGTH]],
            "config": shareable(self.config) | {"script": "+".join(scripts), SETUP: setup},
        }
