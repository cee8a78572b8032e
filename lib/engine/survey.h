/* A sink that keeps nothing of the tensors but, if asked, their statistics. */
#ifndef FSDP_ENGINE_SURVEY_H
#define FSDP_ENGINE_SURVEY_H

#include "core/sink.h"

typedef struct fsdp_tally {
    double min, max, sum, squares; /* of the finite elements */
    uint64_t finite, nan, inf;
    uint64_t first_bad; /* the position of the first NaN or inf */
} fsdp_tally;

/* Start from {0}. */
typedef struct fsdp_survey {
    fsdp_sink sink;
    fsdp_arena arena;
} fsdp_survey;

/* Makes room for all of a catalog's tensors, without adding any. */
fsdp_status fsdp_survey_init(fsdp_survey *survey, const fsdp_catalog *catalog, fsdp_error *err);
fsdp_status fsdp_survey_add(fsdp_survey *survey, const fsdp_tensor *tensor, bool tally,
                            fsdp_error *err);
void fsdp_survey_free(fsdp_survey *survey);

/* After the job, for an item that was tallied. The result does not depend on the threads. */
fsdp_tally fsdp_survey_total(const fsdp_item *item);

#endif
