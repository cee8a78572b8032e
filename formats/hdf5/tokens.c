/* Moved to lib/util/json_read.c. */
