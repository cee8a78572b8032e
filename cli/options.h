/* One table of options yields both the parser and the help. */
#ifndef CLI_OPTIONS_H
#define CLI_OPTIONS_H

#include "cli.h"

bool is_help(const char *word);

/* Parses the NULL-terminated `words`. False means that help or a complaint has been printed, and
 * that the program should exit with *status. */
bool parse_arguments(arguments *args, int *status, const command *cmd, char **words);
void free_arguments(arguments *args);

#endif
