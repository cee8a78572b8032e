/* A report as bytes, for sending to another rank. */
#ifndef FSDP_TREE_SERIALIZE_REPORT_H
#define FSDP_TREE_SERIALIZE_REPORT_H

#include "tree/report.h"

/* A string, or NULL. What is taken points into the message. */
void fsdp_put_string(fsdp_buf *out, const char *text);
const char *fsdp_take_string(fsdp_cursor *in);

/* Copies `size` bytes, or zeros if the message is too short. */
void fsdp_take_copy(void *out, fsdp_cursor *in, size_t size);

/* Taking findings adds them to those that the report has. */
void fsdp_put_findings(fsdp_buf *out, const fsdp_report *report);
void fsdp_take_findings(fsdp_report *report, fsdp_cursor *in);

/* Taking a report replaces the one that is there. */
void fsdp_put_report(fsdp_buf *out, const fsdp_report *report);
void fsdp_take_report(fsdp_report *report, fsdp_cursor *in);

#endif
