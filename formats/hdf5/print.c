/* Moved to lib/util/json_write.c. */
