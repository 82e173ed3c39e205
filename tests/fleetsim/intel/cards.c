/* What the core and Sysman share. */
#include "cards.h"

#include <fcntl.h>
#include <stdio.h>
#include <string.h>

Card cards[MAX_CARDS];

/* The file "cards" has a line for each, with what machine.h has no field for. */
bool cards_attach(void) {
    if (!machine_attach() || machine->driver != DRIVER_OK) return false;
    FILE *file = fdopen(state_open("cards", O_RDONLY), "r");
    if (!file) return false;
    const Device *tiles = &machine->devices[machine->gpu_count];
    for (Card *card = cards; card < cards + machine->gpu_count; tiles += card++->tile_count) {
        if (fscanf(file, "%d %d %d %lld", &card->tile_count, &card->integrated, &card->driver,
                   &card->largest_allocation) != 4)
            break;
        card->device = &machine->devices[card - cards];
        card->tiles = tiles;
    }
    fclose(file);
    return true;
}

void describe(const Card *card, int tile, ze_device_properties_t *properties) {
    properties->type = ZE_DEVICE_TYPE_GPU;
    properties->vendorId = 0x8086;
    properties->flags = card->integrated ? ZE_DEVICE_PROPERTY_FLAG_INTEGRATED : 0;
    strcpy(properties->name, card->device->name);
    const char *text = (tile < 0 ? card->device : &card->tiles[tile])->uuid + strlen("XPU-");
    for (int at = 0; at < 16; at++, text += 2) {
        text += *text == '-';
        sscanf(text, "%2hhx", &properties->uuid.id[at]);
    }
}

/* A count of 0 asks how many there are. */
void give_handles(void **all, uint32_t available, uint32_t *count, void *out) {
    bool asks_count = *count == 0;
    if (asks_count || *count > available) *count = available;
    if (!asks_count && out) memcpy(out, all, *count * sizeof *all);
}
