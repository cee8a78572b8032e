#include "convert.h"

const command merge_command = {
    .name = "merge",
    .bit = FOR_MERGE,
    .operands = {"SRC", "DST"},
    .summary = "write a checkpoint as one file",
    .details = "Writes SRC as one file, .h5 or .safetensors, streaming within the memory budget.\n"
               "What the format cannot hold is named on stderr. DST appears whole or not at all.",
    .examples = "  fsdp-ckpt merge step-1000 full.h5\n"
                "  fsdp-ckpt merge step-1000 model.safetensors --select model\n"
                "  fsdp-ckpt merge step-1000 lora.safetensors --select model --include '*lora_*'",
    .run = convert};
