/* One table of options yields both the parser and the help. */
#ifndef CLI_OPTIONS_H
#define CLI_OPTIONS_H

#include "cli.h"

void print_help(const command *cmd);

/* Parses the NULL-terminated `words`. False after a complaint. Free the arguments either way. */
bool parse_arguments(arguments *args, const command *cmd, char **words);
void free_arguments(arguments *args);

#endif
