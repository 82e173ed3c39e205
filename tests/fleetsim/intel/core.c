/* Level Zero's core: the devices under the mask, contexts, memory and copies. */
#include "cards.h"

#include <pthread.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

enum { MAX_DRIVERS = 2, MAX_SHOWN = MAX_CARDS * MAX_TILES, HEADER = 4096 };

/* A device is some tiles of one card. */
typedef struct {
    const Card *card;
    unsigned tiles;
} Shown;

typedef struct {
    Shown devices[MAX_SHOWN];
    uint32_t count;
} Driver;

/* A context spans a driver's devices. It enters the ledger of a tile when it first uses that. */
typedef struct {
    int slots[MAX_DEVICES]; /* plus 1 */
} Context;

typedef struct {
    const Shown *shown;
    size_t size;
} Allocation;

static Driver drivers[MAX_DRIVERS];
static pid_t started_in;

#define FOR_TILES(tile, shown)                                                                     \
    for (const Device *tile = (shown)->card->tiles;                                                \
         tile < (shown)->card->tiles + (shown)->card->tile_count; tile++)                          \
        if ((shown)->tiles >> (tile - (shown)->card->tiles) & 1)

/* The real driver uses std::stoul, whose exception nothing catches. */
static uint32_t to_index(const char *text) {
    char *end;
    unsigned long index = strtoul(text, &end, 0);
    if (end == text) abort();
    return index;
}

static void allow(const char *entry, const Card **present, uint32_t count, bool by_tile, unsigned *allowed) {
    uint32_t index = to_index(entry);
    const char *dot = strchr(entry, '.');
    for (uint32_t at = 0; at < count; at++) {
        uint32_t tiles = present[at]->tile_count, width = by_tile ? tiles : 1;
        if (index >= width) {
            index -= width;
            continue;
        }
        if (!dot)
            allowed[at] |= by_tile ? 1u << index : ~0u;
        else if (!by_tile && to_index(dot + 1) < tiles)
            allowed[at] |= 1u << to_index(dot + 1);
        return;
    }
}

static void enumerate(Driver *driver) {
    const Card *present[MAX_CARDS];
    uint32_t count = 0;
    for (int integrated = 0; integrated < 2; integrated++)
        for (const Card *card = cards; card < cards + machine->gpu_count; card++)
            if (card->integrated == integrated && card->driver == driver - drivers &&
                !has_fault(card->device, FAULT_LOST | FAULT_NO_PERMISSION))
                present[count++] = card;
    if (!count) return;

    const char *hierarchy = getenv("ZE_FLAT_DEVICE_HIERARCHY") ?: "", *mask = getenv("ZE_AFFINITY_MASK") ?: "";
    bool by_tile = !strcmp(hierarchy, "FLAT") || !strcmp(hierarchy, "COMBINED") ||
                   (strcmp(hierarchy, "COMPOSITE") && present[0]->tile_count > 1);
    bool has_mask = *mask && strcmp(mask, "default");
    unsigned allowed[MAX_CARDS];
    memset(allowed, has_mask ? 0 : ~0, sizeof allowed);
    char *copy = strdup(mask), *rest = copy;
    while (has_mask && rest && *rest) allow(strsep(&rest, ","), present, count, by_tile, allowed);
    free(copy);

    for (uint32_t at = 0; at < count; at++) {
        unsigned tiles = allowed[at] & ((1u << present[at]->tile_count) - 1);
        if (tiles && !by_tile) driver->devices[driver->count++] = (Shown){present[at], tiles};
        for (unsigned bit = 1; by_tile && bit <= tiles; bit <<= 1)
            if (tiles & bit) driver->devices[driver->count++] = (Shown){present[at], bit};
    }
}

static void start(void) {
    if (!cards_attach()) return;
    for (int at = 0; at < MAX_DRIVERS; at++) enumerate(&drivers[at]);
    uint32_t count = drivers[0].count + drivers[1].count;
    sleep_us(machine->cu_init_us_per_gpu * count);
    if (count) started_in = getpid();
}

static ze_result_t started(void) {
    return started_in == getpid() ? ZE_RESULT_SUCCESS : ZE_RESULT_ERROR_UNINITIALIZED;
}

API ze_result_t zeInit(ze_init_flags_t flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    log_event("zeInit", NULL, started(), 0);
    return started();
}

API ze_result_t zeDriverGet(uint32_t *count, ze_driver_handle_t *out) {
    TRY(started());
    void *all[MAX_DRIVERS];
    uint32_t available = 0;
    for (int at = 0; at < MAX_DRIVERS; at++)
        if (drivers[at].count) all[available++] = &drivers[at];
    give_handles(all, available, count, out);
    return ZE_RESULT_SUCCESS;
}

API ze_result_t zeDeviceGet(ze_driver_handle_t handle, uint32_t *count, ze_device_handle_t *out) {
    Driver *driver = (Driver *)handle;
    void *all[MAX_SHOWN];
    for (uint32_t at = 0; at < driver->count; at++) all[at] = &driver->devices[at];
    give_handles(all, driver->count, count, out);
    return ZE_RESULT_SUCCESS;
}

static int tile_count(const Shown *shown) { return __builtin_popcount(shown->tiles); }

API ze_result_t zeDeviceGetProperties(ze_device_handle_t handle, ze_device_properties_t *properties) {
    const Shown *shown = (Shown *)handle;
    describe(shown->card, tile_count(shown) == 1 ? __builtin_ctz(shown->tiles) : -1, properties);
    properties->maxMemAllocSize = shown->card->largest_allocation ?: shown->card->tiles->total * tile_count(shown);
    return ZE_RESULT_SUCCESS;
}

API ze_result_t zeDeviceGetMemoryProperties(ze_device_handle_t handle, uint32_t *count,
                                            ze_device_memory_properties_t *properties) {
    const Shown *shown = (Shown *)handle;
    if (*count && properties) properties->totalSize = shown->card->tiles->total * tile_count(shown);
    *count = 1;
    return ZE_RESULT_SUCCESS;
}

API ze_result_t zeDevicePciGetPropertiesExt(ze_device_handle_t handle, ze_pci_ext_properties_t *properties) {
    memset(&properties->address, 0, sizeof properties->address);
    properties->address.bus = ((Shown *)handle)->card->device->bus;
    return ZE_RESULT_SUCCESS;
}

API ze_result_t zeContextCreate(ze_driver_handle_t driver, const ze_context_desc_t *desc,
                                ze_context_handle_t *out) {
    TRY(started());
    *out = calloc(1, sizeof(Context));
    return ZE_RESULT_SUCCESS;
}

static int *slot_of(ze_context_handle_t context, const Device *tile) {
    return &((Context *)context)->slots[tile - machine->devices];
}

static ze_result_t enter(ze_context_handle_t context, const Device *tile) {
    if (*slot_of(context, tile)) return ZE_RESULT_SUCCESS;
    hang_while(tile, FAULT_CONTEXT_HANG);
    sleep_us(machine->context_us);
    ledger_lock();
    ze_result_t result = ZE_RESULT_SUCCESS;
    if (has_fault(tile, FAULT_LOST | FAULT_WEDGED | FAULT_ECC))
        result = ZE_RESULT_ERROR_DEVICE_LOST;
    else if (ledger_free(tile) < machine->context_bytes ||
             !(*slot_of(context, tile) = ledger_claim(tile, machine->context_bytes) + 1))
        result = ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
    log_event("ctxCreate", tile, result, machine->context_bytes);
    ledger_unlock();
    return result;
}

API ze_result_t zeContextDestroy(ze_context_handle_t context) {
    for (const Device *tile = machine->devices; tile < machine->devices + machine->device_count; tile++) {
        if (!*slot_of(context, tile)) continue;
        ledger_release(*slot_of(context, tile) - 1);
        log_event("ctxDestroy", tile, 0, 0);
    }
    free(context);
    return ZE_RESULT_SUCCESS;
}

API ze_result_t zeCommandListCreateImmediate(ze_context_handle_t context, ze_device_handle_t device,
                                             const ze_command_queue_desc_t *desc, ze_command_list_handle_t *out) {
    if (desc->mode != ZE_COMMAND_QUEUE_MODE_SYNCHRONOUS) return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
    FOR_TILES(tile, (Shown *)device) TRY(enter(context, tile));
    *out = (ze_command_list_handle_t)device;
    return ZE_RESULT_SUCCESS;
}

API ze_result_t zeCommandListDestroy(ze_command_list_handle_t commands) { return ZE_RESULT_SUCCESS; }

API ze_result_t zeCommandListAppendMemoryCopy(ze_command_list_handle_t commands, void *to, const void *from,
                                              size_t size, ze_event_handle_t signal, uint32_t wait_count,
                                              ze_event_handle_t *waits) {
    memcpy(to, from, size);
    return ZE_RESULT_SUCCESS;
}

/* An allocation is spread evenly over the device's tiles. */
API ze_result_t zeMemAllocDevice(ze_context_handle_t context, const ze_device_mem_alloc_desc_t *desc, size_t size,
                                 size_t alignment, ze_device_handle_t device, void **out) {
    const Shown *shown = (Shown *)device;
    if (!size || (shown->card->largest_allocation && size > shown->card->largest_allocation))
        return ZE_RESULT_ERROR_UNSUPPORTED_SIZE;
    FOR_TILES(tile, shown) TRY(enter(context, tile));
    int64_t share = size / tile_count(shown);
    ze_result_t result = ZE_RESULT_SUCCESS;
    ledger_lock();
    FOR_TILES(tile, shown) if (ledger_free(tile) < share) result = ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
    FOR_TILES(tile, shown) {
        if (!result) ledger_adjust(*slot_of(context, tile) - 1, share);
        log_event("alloc", tile, result, share);
    }
    ledger_unlock();
    TRY(result);
    Allocation *header =
        mmap(NULL, HEADER + size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (header == MAP_FAILED) return ZE_RESULT_ERROR_OUT_OF_DEVICE_MEMORY;
    *header = (Allocation){shown, size};
    *out = (char *)header + HEADER;
    return ZE_RESULT_SUCCESS;
}

API ze_result_t zeMemFree(ze_context_handle_t context, void *pointer) {
    Allocation *header = (Allocation *)((char *)pointer - HEADER);
    int64_t share = header->size / tile_count(header->shown);
    FOR_TILES(tile, header->shown) {
        ledger_adjust(*slot_of(context, tile) - 1, -share);
        log_event("free", tile, 0, share);
    }
    munmap(header, HEADER + header->size);
    return ZE_RESULT_SUCCESS;
}
