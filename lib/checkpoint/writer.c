/* The one writer of saves and conversions. */
#include "checkpoint/commit.h"
