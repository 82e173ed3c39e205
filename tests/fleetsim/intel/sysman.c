/* Sysman: every card whatever the mask, with memory and load by tile, and processes by card. */
#include "cards.h"

#include <pthread.h>
#include <string.h>
#include <time.h>

static void *listed[MAX_CARDS];
static uint32_t listed_count;

/* The last card comes first, so that nothing can rely on the core's order. */
static void start(void) {
    if (!cards_attach()) return;
    sleep_us(machine->nvml_init_us);
    for (int at = machine->gpu_count; at--;)
        if (!has_fault(cards[at].device, FAULT_NO_PERMISSION | FAULT_NOT_IN_SYSMAN))
            listed[listed_count++] = &cards[at];
}

API ze_result_t zesInit(zes_init_flags_t flags) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, start);
    ze_result_t result = listed_count ? ZE_RESULT_SUCCESS : ZE_RESULT_ERROR_UNINITIALIZED;
    log_event("zesInit", NULL, result, 0);
    return result;
}

API ze_result_t zesDriverGet(uint32_t *count, zes_driver_handle_t *out) {
    if (!listed_count) return ZE_RESULT_ERROR_UNINITIALIZED;
    give_handles((void *[]){listed}, 1, count, out);
    return ZE_RESULT_SUCCESS;
}

API ze_result_t zesDeviceGet(zes_driver_handle_t driver, uint32_t *count, zes_device_handle_t *out) {
    give_handles(listed, listed_count, count, out);
    return ZE_RESULT_SUCCESS;
}

API ze_result_t zesDeviceGetProperties(zes_device_handle_t handle, zes_device_properties_t *properties) {
    const Card *card = (Card *)handle;
    describe(card, -1, &properties->core);
    properties->numSubdevices = card->tile_count > 1 ? card->tile_count : 0;
    return ZE_RESULT_SUCCESS;
}

API ze_result_t zesDevicePciGetProperties(zes_device_handle_t handle, zes_pci_properties_t *properties) {
    memset(&properties->address, 0, sizeof properties->address);
    properties->address.bus = ((Card *)handle)->device->bus;
    return ZE_RESULT_SUCCESS;
}

static ze_result_t reach(const Device *device) {
    hang_while(device, FAULT_NVML_HANG);
    return has_fault(device, FAULT_LOST) ? ZE_RESULT_ERROR_DEVICE_LOST : ZE_RESULT_SUCCESS;
}

API ze_result_t zesDeviceGetState(zes_device_handle_t handle, zes_device_state_t *state) {
    const Device *device = ((Card *)handle)->device;
    state->reset = (has_fault(device, FAULT_WEDGED) ? ZES_RESET_REASON_FLAG_WEDGED : 0) |
                   (has_fault(device, FAULT_REMAP_PENDING) ? ZES_RESET_REASON_FLAG_REPAIR : 0);
    return ZE_RESULT_SUCCESS;
}

API ze_result_t zesDeviceProcessesGetState(zes_device_handle_t handle, uint32_t *count, zes_process_state_t *out) {
    const Card *card = (Card *)handle;
    TRY(reach(card->device));
    if (has_fault(card->device, FAULT_HIDDEN_PROCESSES)) return ZE_RESULT_ERROR_UNSUPPORTED_FEATURE;
    zes_process_state_t all[MAX_TILES * MAX_PROCESSES];
    uint32_t available = 0;
    for (int tile = 0; tile < card->tile_count; tile++) {
        Process processes[MAX_PROCESSES];
        for (int each = 0, found = ledger_processes(&card->tiles[tile], processes); each < found; each++) {
            uint32_t at = 0;
            while (at < available && all[at].processId != processes[each].pid) at++;
            if (at == available) all[available++] = (zes_process_state_t){.processId = processes[each].pid};
            all[at].memSize += processes[each].bytes;
            all[at].engines |= processes[each].type == PROCESS_GRAPHICS ? ZES_ENGINE_TYPE_FLAG_RENDER : ZES_ENGINE_TYPE_FLAG_COMPUTE;
        }
    }
    if (*count && *count < available) return ZE_RESULT_ERROR_INVALID_SIZE;
    if (*count && out) memcpy(out, all, available * sizeof *all);
    *count = available;
    return ZE_RESULT_SUCCESS;
}

/* The handle of a memory module or of a group of engines is its tile. */
static ze_result_t give_tiles(const Card *card, bool has_any, uint32_t *count, void *out) {
    void *all[MAX_TILES];
    for (int tile = 0; tile < card->tile_count; tile++) all[tile] = (void *)&card->tiles[tile];
    give_handles(all, has_any ? card->tile_count : 0, count, out);
    return ZE_RESULT_SUCCESS;
}

static const Card *card_of(const void *tile) { return &cards[((const Device *)tile)->gpu]; }

API ze_result_t zesDeviceEnumMemoryModules(zes_device_handle_t handle, uint32_t *count, zes_mem_handle_t *out) {
    return give_tiles((Card *)handle, !((Card *)handle)->integrated, count, out);
}

API ze_result_t zesMemoryGetProperties(zes_mem_handle_t tile, zes_mem_properties_t *properties) {
    properties->onSubdevice = card_of(tile)->tile_count > 1;
    properties->subdeviceId = (Device *)tile - card_of(tile)->tiles;
    properties->location = ZES_MEM_LOC_DEVICE;
    return ZE_RESULT_SUCCESS;
}

API ze_result_t zesMemoryGetState(zes_mem_handle_t handle, zes_mem_state_t *state) {
    const Device *tile = (Device *)handle;
    TRY(reach(tile));
    state->health = has_fault(tile, FAULT_ECC) ? ZES_MEM_HEALTH_CRITICAL : ZES_MEM_HEALTH_OK;
    state->size = tile->total;
    state->free = has_fault(tile, FAULT_UNPRIVILEGED) ? tile->total : ledger_free(tile);
    return ZE_RESULT_SUCCESS;
}

API ze_result_t zesDeviceEnumEngineGroups(zes_device_handle_t handle, uint32_t *count, zes_engine_handle_t *out) {
    return give_tiles((Card *)handle, !has_fault(((Card *)handle)->device, FAULT_UNPRIVILEGED), count, out);
}

API ze_result_t zesEngineGetProperties(zes_engine_handle_t tile, zes_engine_properties_t *properties) {
    properties->type = ZES_ENGINE_GROUP_ALL;
    properties->onSubdevice = card_of(tile)->tile_count > 1;
    properties->subdeviceId = (Device *)tile - card_of(tile)->tiles;
    return ZE_RESULT_SUCCESS;
}

/* Each process adds up a tile's active time from its own first reading. */
API ze_result_t zesEngineGetActivity(zes_engine_handle_t handle, zes_engine_stats_t *stats) {
    static zes_engine_stats_t counters[MAX_DEVICES];
    const Device *tile = (Device *)handle;
    TRY(reach(tile));
    struct timespec clock;
    clock_gettime(CLOCK_MONOTONIC, &clock);
    zes_engine_stats_t *counter = &counters[tile - machine->devices];
    uint64_t now = clock.tv_sec * 1000000 + clock.tv_nsec / 1000;
    counter->activeTime += (now - counter->timestamp) * tile->utilization / 100;
    counter->timestamp = now;
    *stats = *counter;
    return ZE_RESULT_SUCCESS;
}
