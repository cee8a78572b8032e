#include "formats/hdf5/frame.h"

#include "formats/hdf5/header.h"

#if H5_VERSION_GE(1, 13, 2)
#include <H5FDdevelop.h>
#endif
#include <pthread.h>
#include <stdlib.h>
#include <string.h>

/* Far less than libhdf5's default, under which many datasets take hundreds of MiB. */
#define METADATA_CACHE_SIZE (512 * FSDP_KIB)

typedef struct {
    H5FD_t base;
    fsdp_frame *frame;
} handle;

static fsdp_frame *frame_of(const H5FD_t *file)
{
    return ((const handle *)file)->frame;
}

static H5FD_t *driver_open(const char *name, unsigned flags, hid_t access, haddr_t max_address)
{
    fsdp_frame *const *frame = H5Pget_driver_info(access);
    handle *file = frame ? calloc(1, sizeof *file) : NULL;

    if (file)
        file->frame = *frame;
    else if (frame)
        (*frame)->tail.failed = true;
    return (H5FD_t *)file;
}

static herr_t driver_close(H5FD_t *file)
{
    free(file);
    return 0;
}

static haddr_t driver_get_eoa(const H5FD_t *file, H5FD_mem_t type)
{
    return frame_of(file)->allocated_end;
}

static herr_t driver_set_eoa(H5FD_t *file, H5FD_mem_t type, haddr_t address)
{
    frame_of(file)->allocated_end = address;
    return 0;
}

static haddr_t driver_get_eof(const H5FD_t *file, H5FD_mem_t type)
{
    const fsdp_frame *frame = frame_of(file);

    return frame->writing ? 0 : frame->data_end + frame->tail.size;
}

static haddr_t driver_alloc(H5FD_t *file, H5FD_mem_t type, hid_t transfer, hsize_t size)
{
    fsdp_frame *frame = frame_of(file);

    if (type == H5FD_MEM_DRAW && size == frame->place_size) {
        frame->place_size = 0;
        return frame->place_offset;
    }
    frame->allocated_end += size;
    return frame->allocated_end - size;
}

static bool touches_data(fsdp_frame *frame, H5FD_mem_t type, haddr_t address, size_t size)
{
    if (type != H5FD_MEM_DRAW || address < frame->head.size || address >= frame->data_end)
        return false;
    frame->touched_offset = address;
    frame->touched_size = size;
    return true;
}

/* libhdf5 reads ahead, past what it wrote; there it finds zeros. */
static herr_t driver_read(H5FD_t *file, H5FD_mem_t type, hid_t transfer, haddr_t address,
                          size_t size, void *data)
{
    fsdp_frame *frame = frame_of(file);
    const fsdp_buf *part = address < frame->data_end ? &frame->head : &frame->tail;
    uint64_t at = address < frame->data_end ? address : address - frame->data_end;

    if (touches_data(frame, type, address, size))
        return 0;
    memset(data, 0, size);
    if (at < part->size)
        memcpy(data, part->data + at, fsdp_min(size, part->size - at));
    return 0;
}

static void extend_tail(fsdp_frame *frame, uint64_t end)
{
    size_t more = end - fsdp_min(end, frame->data_end + frame->tail.size);
    void *room = fsdp_buf_extend(&frame->tail, more);

    if (room)
        memset(room, 0, more);
}

/* Never fails as far as libhdf5 can tell; the buffers remember. */
static herr_t driver_write(H5FD_t *file, H5FD_mem_t type, hid_t transfer, haddr_t address,
                           size_t size, const void *data)
{
    fsdp_frame *frame = frame_of(file);

    if (touches_data(frame, type, address, size))
        return 0;
    if (fsdp_within(address, size, frame->head.size)) {
        memcpy(frame->head.data + address, data, size);
    } else if (address < frame->data_end) {
        frame->head.failed = true;
    } else {
        extend_tail(frame, address + size);
        if (!frame->tail.failed)
            memcpy(frame->tail.data + (address - frame->data_end), data, size);
    }
    return 0;
}

static const H5FD_class_t driver = {
#if H5_VERSION_GE(1, 13, 2)
    .version = H5FD_CLASS_VERSION,
    .value = 0x1f5, /* from the range for unregistered drivers */
#endif
    .name = "fsdp-ckpt frame",
    .maxaddr = INT64_MAX,
    .fc_degree = H5F_CLOSE_STRONG,
    .fapl_size = sizeof(fsdp_frame *),
    .open = driver_open,
    .close = driver_close,
    .alloc = driver_alloc,
    .get_eoa = driver_get_eoa,
    .set_eoa = driver_set_eoa,
    .get_eof = driver_get_eof,
    .read = driver_read,
    .write = driver_write,
    .fl_map = H5FD_FLMAP_DICHOTOMY,
};

/* libhdf5 need not be thread-safe, and a child forked while a thread is inside it can hang. So
 * this is held around every use, and by fork(). */
static pthread_mutex_t library_lock = PTHREAD_MUTEX_INITIALIZER;

static void lock_library(void)
{
    pthread_mutex_lock(&library_lock);
}

static void unlock_library(void)
{
    pthread_mutex_unlock(&library_lock);
}

static void guard_forks(void)
{
    pthread_atfork(lock_library, unlock_library, unlock_library);
}

static bool configure_access(hid_t access, hid_t driver_id, fsdp_frame *frame)
{
    H5AC_cache_config_t cache = {.version = H5AC__CURR_CACHE_CONFIG_VERSION};

    if (H5Pget_mdc_config(access, &cache) < 0)
        return false;
    cache.set_initial_size = true;
    cache.initial_size = cache.min_size = cache.max_size = METADATA_CACHE_SIZE;
    return H5Pset_mdc_config(access, &cache) >= 0 &&
           H5Pset_driver(access, driver_id, &frame) >= 0 &&
           H5Pset_libver_bounds(access, H5F_LIBVER_V110, H5F_LIBVER_V110) >= 0;
}

static hid_t create_file(fsdp_frame *frame, hid_t access)
{
    hid_t creation = H5Pcreate(H5P_FILE_CREATE), file = H5I_INVALID_HID;

    if (H5Pset_userblock(creation, FSDP_H5_HEADER_SIZE) >= 0 &&
        H5Pset_obj_track_times(creation, false) >= 0)
        file = H5Fcreate(driver.name, H5F_ACC_TRUNC, creation, access);
    H5Pclose(creation);
    /* The superblock and the root group are in the head now. All else comes after the data. */
    frame->head.failed |= frame->allocated_end > frame->head.size;
    frame->allocated_end = frame->data_end;
    return file;
}

static fsdp_status with_file(fsdp_frame *frame, fsdp_frame_fn visit, const void *context,
                             fsdp_error *err)
{
    hid_t driver_id = H5FDregister(&driver), access = H5Pcreate(H5P_FILE_ACCESS);
    hid_t file = H5I_INVALID_HID;
    fsdp_status st, failure = frame->writing ? FSDP_ERR_IO : FSDP_ERR_DAMAGED;

    if (configure_access(access, driver_id, frame))
        file = frame->writing ? create_file(frame, access)
                              : H5Fopen(driver.name, H5F_ACC_RDONLY, access);
    if (file < 0) {
        st = fsdp_fail(err, failure, "libhdf5 cannot open it");
    } else {
        st = visit(frame, file, context, err);
        if (H5Fclose(file) < 0 && st == FSDP_OK)
            st = fsdp_fail(err, failure, "libhdf5 cannot close it");
    }
    H5Pclose(access);
    H5FDunregister(driver_id);
    return st;
}

fsdp_status fsdp_frame_visit(fsdp_frame *frame, fsdp_frame_fn visit, const void *context,
                             fsdp_error *err)
{
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    fsdp_status st;

    pthread_once(&once, guard_forks);
    lock_library();
    /* This keeps libhdf5's error stack off stderr, and puts the host's handler back after. */
    H5E_BEGIN_TRY
    {
        st = with_file(frame, visit, context, err);
    }
    H5E_END_TRY
    unlock_library();
    if (frame->writing)
        extend_tail(frame, frame->allocated_end);
    if (frame->tail.failed)
        return fsdp_fail_memory(err);
    if (st == FSDP_OK && frame->writing && frame->head.failed)
        return fsdp_fail(err, FSDP_ERR_UNSUPPORTED, "this libhdf5 puts metadata where our data is");
    return st;
}

void fsdp_frame_free(fsdp_frame *frame)
{
    fsdp_buf_free(&frame->head);
    fsdp_buf_free(&frame->tail);
}
