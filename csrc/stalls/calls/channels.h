/* Counts the messages to and from each peer in each group, so that a send can be paired with its
 * receive however old it is. */
#pragma once

#include "stalls/calls/log.h"

/* Gives a send or a receive its number. A probe passes false: it leaves the message in place. */
void fg_channel_number(struct fg_call *call, bool is_counted);

/* Adds "channels", each as [group, peer, sent, received]. Hold the lock. */
void fg_channels_write(struct fg_text *json);
void fg_channels_forget_group(uint64_t group);
void fg_channels_forget(void);
