"""Logging and saving for a run group: each member gets the files that it would get alone."""

from typing import Any

import lightning
from lightning.pytorch import Trainer

from gptlab.inference.checkpoint import save_checkpoint
from gptlab.store.files import open_atomically
from gptlab.training.callbacks.supervisor import Supervisor
from gptlab.training.checkpoints import create_loop_state


class GroupSupervisor(Supervisor):
    flush_seconds = 1.0

    def on_fit_start(self, trainer: Trainer, module: Any) -> None:
        super().on_fit_start(trainer, module)
        if self.step:
            trainer.fit_loop.load_state_dict(create_loop_state(trainer, self.step)["fit_loop"])

    def take_logged(
        self, trainer: Trainer, module: Any, is_validation: bool
    ) -> list[dict[str, float]]:
        if is_validation:
            columns = {
                name: [each[name] for each in self.validation.logged]
                for name in self.validation.logged[0]
            }
            del columns["val_loss"]
        else:
            columns = {name: values.tolist() for name, values in module.logged.items()}
        return [
            {" ".join(name.split()): values[index] for name, values in columns.items()}
            for index in range(len(self.recorders))
        ]

    def write_checkpoints(
        self, trainer: Trainer, module: Any, best: list[int], is_complete: bool
    ) -> None:
        weights = module.model.export_weights()
        optimizer_states = [] if is_complete else module.group_optimizer.export_states(self.step)
        for index in self.list_active():
            recorder = self.recorders[index]
            content = recorder.describe_checkpoint(weights[index])
            last, best_path = map(recorder.run.get_checkpoint_path, ("last", "best"))
            if index in best:
                save_checkpoint(best_path, content)
            if index in best and is_complete:  # copying is quicker than serialising again
                with open_atomically(last) as file:
                    file.write(best_path.read_bytes())
                continue
            if not is_complete:
                content |= {
                    "state_dict": {f"model.{name}": x for name, x in weights[index].items()},
                    "optimizer_states": [optimizer_states[index]],
                    "lr_schedulers": [],
                    "pytorch-lightning_version": lightning.__version__,
                }
            save_checkpoint(last, content)
