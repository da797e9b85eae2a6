from seqmix.cli import main

TINY = "--device cpu --layers nope --num-layers 1 --hidden-size 16 --seq-len 16 --batch-size 64 --steps 2"


def train(text, out, flags=TINY):
    return main(["train", "--text", str(text), *(["--out", str(out)] if out else []), *flags.split()])


def weights_file(out):
    return (out / "model.safetensors").read_bytes()


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}
