/* The earlier names of util/json.h, until format.c has the new ones. */
#define fsdp_token fsdp_json
#define fsdp_tokens fsdp_json_document
#define fsdp_tokens_free fsdp_json_free
#define fsdp_token_count fsdp_json_count
#define fsdp_token_member fsdp_json_member
