"""`callbacks=diagnostics`: gradient, update and activation statistics for each layer."""

from functools import partial
from typing import Any

from lightning.pytorch import Callback
from torch import Tensor, nn
from torch.nn.utils import get_total_norm

from gptlab.inference.scoring import compute_logits, enter_eval_mode
from gptlab.models.gpt import MLP


class Diagnostics(Callback):
    """Reads activations in a separate forward pass, so it does not change the run's result."""

    def __init__(self) -> None:
        self.old_weights: dict[str, list[Tensor]] = {}
        self.metrics: dict[str, Tensor] = {}

    def on_before_optimizer_step(self, trainer: Any, module: Any, optimizer: Any) -> None:
        if (trainer.global_step + 1) % trainer.log_every_n_steps == 0:
            for name, layer in _list_layers(module.model).items():
                if gradients := [w.grad for w in layer.parameters() if w.grad is not None]:
                    self.metrics[f"gradient/{name}"] = get_total_norm(gradients)
                    self.old_weights[name] = [w.detach().clone() for w in layer.parameters()]

    def on_train_batch_end(self, trainer: Any, module: Any, _: Any, batch: Any, __: int) -> None:
        if not self.old_weights or trainer.logger is None:
            return
        model, layers = module.model, _list_layers(module.model)
        for name, old in self.old_weights.items():
            updates = [w.detach() - o for w, o in zip(layers[name].parameters(), old, strict=True)]
            self.metrics[f"update_ratio/{name}"] = get_total_norm(updates) / get_total_norm(old)
        activations = {n: m.activation for n, m in model.named_modules() if isinstance(m, MLP)}
        hooks = [
            layer.register_forward_hook(partial(record, name))
            for record, named in ((self._record_rms, layers), (self._record_dead, activations))
            for name, layer in named.items()
        ]
        with enter_eval_mode(model):
            compute_logits(model, batch[-1].batch)
        for hook in hooks:
            hook.remove()
        metrics = {name: float(value) for name, value in self.metrics.items()}
        trainer.logger.log_metrics(metrics, trainer.global_step)
        self.old_weights, self.metrics = {}, {}

    def _record_rms(self, name: str, _: nn.Module, __: Any, output: Any) -> None:
        x = output[0] if isinstance(output, tuple) else output
        self.metrics[f"activation/{name}"] = x.float().square().mean().sqrt()

    def _record_dead(self, name: str, _: nn.Module, __: Any, output: Tensor) -> None:
        """Record the fraction of hidden units that no token of the batch activates."""
        if output.numel():
            peaks = output.flatten(0, -2).abs().amax(0)
            self.metrics[f"dead_units/{name}"] = (peaks < 1e-4).float().mean()


def _list_layers(model: nn.Module) -> dict[str, nn.Module]:
    """Return the children of `model` that have parameters, with each ModuleList expanded."""
    layers: dict[str, nn.Module] = {}
    for name, child in model.named_children():
        members = child.named_children() if isinstance(child, nn.ModuleList) else [("", child)]
        layers |= {f"{name}.{index}".rstrip("."): layer for index, layer in members}
    return {name: layer for name, layer in layers.items() if list(layer.parameters())}
