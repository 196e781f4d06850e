"""A textured square that slides over a still photograph."""

import cv2
import numpy as np

from perception.vision.samples import load_sample_observations

VIDEO_SIZE, SQUARE_SIZE = (224, 168), 56


def write_video(path, frame_count=6, scene=0, rate=5):
    """Returns the square's mask in each frame. It moves 8 px to the right in each."""
    images = [observation.frames[0].color for observation in load_sample_observations(1)]
    video = cv2.VideoWriter(str(path), cv2.VideoWriter.fourcc(*"mp4v"), rate, VIDEO_SIZE)
    masks = []
    for index in range(frame_count):
        image = cv2.resize(images[1 + scene % 5], VIDEO_SIZE)
        mask = np.zeros(VIDEO_SIZE[::-1], "u1")
        window = np.s_[56 : 56 + SQUARE_SIZE, 28 + 8 * index : 28 + 8 * index + SQUARE_SIZE]
        image[window], mask[window] = cv2.resize(images[0], (SQUARE_SIZE, SQUARE_SIZE)), 1
        video.write(image[..., ::-1].copy())
        masks.append(mask)
    video.release()
    return masks
