"""Steerings in the formats of other runtimes."""

from pathlib import Path
from tempfile import TemporaryDirectory

from noir_lens.core.messages import NoirLensError, import_extra
from noir_lens.core.storage import StrPath, write_atomically
from noir_lens.steering.base import HoldsSteering, Steering, steering_of
from noir_lens.steering.constant import ConstantSteering


def export_gguf(steering: Steering | HoldsSteering, path: StrPath) -> Path:
    """Write a control vector for llama.cpp's `--control-vector`, with the magnitude baked in.

    llama.cpp adds `direction.N` to the output of block N, so the vector that enters layer L is
    `direction.{L-1}`.

    Args:
        steering: Constant vectors that are added at every position, from layer 2 on.
        path: The file to write.
    """
    steering = exportable(steering, "llama.cpp", first_layer=2)
    gguf = import_extra("gguf", "gguf")
    with TemporaryDirectory() as folder:
        draft = Path(folder, "vector.gguf")
        writer = gguf.GGUFWriter(draft, "controlvector")
        writer.add_description(f"noir-lens: {steering.method}")
        writer.add_uint32("controlvector.layer_count", len(steering.vectors))
        for layer, vector in sorted(steering.vectors.items()):
            writer.add_tensor(f"direction.{layer - 1}", vector.float().numpy(force=True))
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return write_atomically(path, draft.read_bytes())


def exportable(found: Steering | HoldsSteering, runtime: str, first_layer: int) -> ConstantSteering:
    """The steering, if it suits a runtime that adds vectors everywhere from `first_layer` on."""
    steering = steering_of(found)
    way_out = (
        "export a steering of the gradient method, or one of Deep Noir that was found with "
        "positions='all' (--positions all)"
    )
    if not isinstance(steering, ConstantSteering):
        raise NoirLensError(
            f"This steering depends on the input, and {runtime} adds a fixed vector; {way_out}."
        )
    if not steering.everywhere:
        raise NoirLensError(
            f"This steering edits the answer position, and {runtime} edits every one; {way_out}."
        )
    if not steering.relative_norm:
        raise NoirLensError("This steering changes nothing; run the model as it is.")
    if min(steering.vectors) < first_layer:
        raise NoirLensError(
            f"This steering has a vector that enters layer {min(steering.vectors)}, and {runtime} "
            f"can add none before layer {first_layer}; use a steering at later layers."
        )
    return steering
