#include "convert.h"

const command merge_command = {
    .name = "merge",
    .bit = FOR_MERGE,
    .operands = {"SRC", "DST"},
    .summary = "write a checkpoint as one file, or as a Hugging Face model",
    .details =
        "Writes SRC as one file (.h5, .safetensors or .pt) or, with --format hf, as a directory\n"
        "that from_pretrained opens, streaming within the memory budget. What the format\n"
        "cannot hold is named on stderr. DST appears whole or not at all.",
    .examples =
        "  fsdp-ckpt merge step-1000 full.pt\n"
        "  fsdp-ckpt merge step-1000 my-model --format hf --dtype bf16 --assets base-model\n"
        "  fsdp-ckpt merge step-1000 model.safetensors --select model --clean-names\n"
        "  fsdp-ckpt merge step-1000 lora.safetensors --select model --include '*lora_*'\n"
        "  fsdp-ckpt merge damaged rest.h5 --salvage",
    .run = convert};
