"""MTP heads under the names that published checkpoints give them, and transformers' own run of one."""

import copy
import json
import re

import torch
from safetensors.torch import load_file, save_file
from transformers.modeling_layers import MtpModel

from tests.support.models import Oracle, _randomize, save_tiny_model

_APART = {  # as Qwen3-Next and Qwen3.5 store it
    "layers.0.enorm.": "mtp.pre_fc_norm_embedding.",
    "layers.0.hnorm.": "mtp.pre_fc_norm_hidden.",
    "layers.0.eh_proj.": "mtp.fc.",
    "layers.0.post_norm.": "mtp.norm.",
    "layers.0.mtp_block.": "mtp.layers.0.",
}


def new_head(model):
    """It shares the model's embedding and LM head."""
    text = model.config.get_text_config()
    text.num_mtp_layers = 1
    if getattr(text, "layer_types", None):
        text.mtp_layer_types = ["full_attention"]
    if getattr(text, "mlp_layer_types", None):
        text.mtp_mlp_layer_types = text.mlp_layer_types[-1:]
    return MtpModel(model, 1)


def save_head(head, folder):
    """Adds it to a checkpoint: as one more layer where the config counts such layers, and otherwise apart."""
    config, tensors = json.loads((folder / "config.json").read_text()), load_file(folder / "model.safetensors")
    text, names = config.get("text_config", config), _APART
    if "num_mtp_layers" in text or "num_nextn_predict_layers" in text:  # as DeepSeek-V3 and GLM-4.5 store it
        layer = f"model.{'language_model.' * (text is not config)}layers.{text['num_hidden_layers']}."
        names = {"layers.0.mtp_block.": layer, "layers.0.post_norm.": f"{layer}shared_head.norm.", "layers.0.": layer}
        tensors[f"{layer}embed_tokens.weight"] = head.embed_tokens.weight.detach()
        tensors[f"{layer}shared_head.head.weight"] = head.shared_head.weight.detach()
    for name, tensor in head.layers.state_dict(prefix="layers.").items():
        ours = next(prefix for prefix in names if name.startswith(prefix))
        tensors |= _unstacked(names[ours] + name.removeprefix(ours), tensor)
    save_file(
        {name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors", {"format": "pt"}
    )


def _unstacked(name, tensor):
    if not (stack := re.fullmatch(r"(.*\.experts)\.(gate_up|down)_proj", name)):
        return {name: tensor}
    parts = stack[2].split("_")
    return {
        f"{stack[1]}.{expert}.{part}_proj.weight": matrix
        for expert, both in enumerate(tensor)
        for part, matrix in zip(parts, both.chunk(len(parts)), strict=True)
    }


class HeadOracle(Oracle):
    """Saves a tiny checkpoint with a random head.

    If `is_good`, the layers and the head's block all add little to a token's embedding, so the two mostly agree.
    """

    @torch.no_grad()
    def __init__(self, folder, architecture, is_good=False, **config):
        super().__init__(save_tiny_model(folder, architecture, **config))
        self.folder = folder
        with torch.random.fork_rng(devices=[]):
            torch.manual_seed(1)
            self.head = new_head(copy.deepcopy(self.model)).eval()
            _randomize(_Layers(self.head.layers))
            self.head.tie_with_main_model(self.model)
            if is_good:
                self._make_good(self.head.layers[0])
                self.model.save_pretrained(folder)
        save_head(self.head, folder)

    def _make_good(self, layer):
        decoder = self.model.get_decoder()
        decoder.embed_tokens.weight.normal_()
        for name, weight in [*decoder.layers.named_parameters(), *layer.named_parameters()]:
            if re.search(r"(o|out|down)_proj", name):
                weight.mul_(0.02)
        layer.eh_proj.weight.mul_(0.02).diagonal().add_(1)
        layer.post_norm.load_state_dict(decoder.norm.state_dict())

    @torch.no_grad()
    def chain_logits(self, ids, drafts=()):
        """For the token after `ids`, and after each of the drafts that follow."""
        hidden = self.model(torch.tensor([ids[:-1]]), output_hidden_states=True, use_cache=False).hidden_states[-1]
        tokens, logits = [*ids[1:], *drafts], []
        for end in range(len(ids) - 1, len(tokens) + 1):
            positions = torch.arange(1, end + 1)[None]
            output = self.head.forward_layer(0, hidden, positions, None, input_ids=torch.tensor([tokens[:end]]))
            hidden = torch.cat([hidden, output[:, -1:]], dim=1)
            logits.append(self.head.shared_head(output[0, -1]))
        return torch.stack(logits)


class _Layers(torch.nn.ModuleList):
    def get_output_embeddings(self):
        return None
