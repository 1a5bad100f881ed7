# @package _global_
scale: paper
