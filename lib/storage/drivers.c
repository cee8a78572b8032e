/* The drivers for URLs. The list has a file to itself so that a test can link its own instead. */
#include "storage/driver.h"

const fsdp_driver *const fsdp_url_drivers[] = {NULL};
