"""Steerings in the formats of other runtimes."""

from pathlib import Path
from tempfile import TemporaryDirectory

from noir_lens.core.messages import NoirLensError, import_extra
from noir_lens.core.storage import StrPath, write_atomically
from noir_lens.steering.base import HoldsSteering, Steering, steering_of
from noir_lens.steering.constant import ConstantSteering


def export_gguf(steering: Steering | HoldsSteering, path: StrPath) -> Path:
    """Write a control vector for llama.cpp's `--control-vector`, with the magnitude baked in.

    llama.cpp adds `direction.N` to the output of block N at every position, so the vector that
    enters layer L is `direction.{L-1}`, and only a `positions="all"` steering can be written.
    """
    steering = _expressible(steering_of(steering))
    gguf = import_extra("gguf", "gguf")
    with TemporaryDirectory() as folder:
        draft = Path(folder, "vector.gguf")
        writer = gguf.GGUFWriter(draft, "controlvector")
        writer.add_description(f"noir-lens: {steering.summary()}")
        writer.add_uint32("controlvector.layer_count", len(steering.vectors))
        for layer, vector in sorted(steering.vectors.items()):
            writer.add_tensor(f"direction.{layer - 1}", vector.float().numpy(force=True))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return write_atomically(path, draft.read_bytes())


def _expressible(steering: Steering) -> ConstantSteering:
    way_out = "export Deep Noir's steering, found with positions='all' (--positions all)"
    if not isinstance(steering, ConstantSteering):
        raise NoirLensError(
            f"The relay's edit depends on the input, and llama.cpp adds a fixed vector; {way_out}."
        )
    if steering.positions != "all":
        raise NoirLensError(
            f"This steering edits the answer position, and llama.cpp edits every one; {way_out}."
        )
    if not steering.relative_norm:
        raise NoirLensError("This steering changes nothing; run the model without a vector.")
    if min(steering.vectors) < 2:
        raise NoirLensError(
            f"This steering has a vector that enters layer {min(steering.vectors)}, and "
            "llama.cpp can add none before layer 2; discover again with layers=[...] from 1 up."
        )
    return steering
